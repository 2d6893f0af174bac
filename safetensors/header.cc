#include "safetensors/header.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/round_up.h"
#include "rapidjson/document.h"
#include "rapidjson/stringbuffer.h"
#include "rapidjson/writer.h"

namespace rondo::safetensors {
namespace {

using Json = rapidjson::Value;

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMetadataKey = "__metadata__";

template <typename... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

absl::Status CheckSize(const Entry& entry) {
  int64_t bits = entry.dtype.bits();
  const bool valid = std::ranges::all_of(entry.shape, [&](int64_t size) {
    return size >= 0 && !__builtin_mul_overflow(bits, size, &bits);
  });
  if (valid && bits % 8 == 0 && bits / 8 == entry.bytes) return absl::OkStatus();
  return Invalid(entry.bytes, " bytes do not make a ", entry.dtype.name(), " [",
                 absl::StrJoin(entry.shape, ", "), "]");
}

std::string TextOf(const Json& text) { return {text.GetString(), text.GetStringLength()}; }

// Null if `object` is not one, or lacks the key.
const Json* Find(const Json& object, const char* key) {
  if (!object.IsObject()) return nullptr;
  const auto member = object.FindMember(key);
  return member == object.MemberEnd() ? nullptr : &member->value;
}

std::optional<std::vector<int64_t>> ParseSizes(const Json& entry, const char* key) {
  const Json* list = Find(entry, key);
  if (list == nullptr || !list->IsArray()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const Json& size : list->GetArray()) {
    if (!size.IsInt64() || size.GetInt64() < 0) return std::nullopt;
    sizes.push_back(size.GetInt64());
  }
  return sizes;
}

absl::StatusOr<Entry> ParseEntry(const Json& object) {
  const Json* name = Find(object, "dtype");
  if (name == nullptr || !name->IsString()) return Invalid("it has no dtype");
  const std::optional<ElementType> dtype = ElementType::Named(TextOf(*name));
  if (!dtype) return Invalid("the format has no dtype ", TextOf(*name));

  auto shape = ParseSizes(object, "shape");
  if (!shape) return Invalid("shape is not a list of sizes");

  const auto offsets = ParseSizes(object, "data_offsets");
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    return Invalid("data_offsets is not a range");
  }

  Entry entry{.dtype = *dtype,
              .shape = *std::move(shape),
              .offset = offsets->front(),
              .bytes = offsets->back() - offsets->front()};
  ABSL_RETURN_IF_ERROR(CheckSize(entry));
  return entry;
}

absl::StatusOr<Metadata> ParseMetadata(const Json& entry) {
  Metadata metadata;
  if (entry.IsNull()) return metadata;
  const auto is_text = [](const Json::Member& member) { return member.value.IsString(); };
  if (!entry.IsObject() || !std::all_of(entry.MemberBegin(), entry.MemberEnd(), is_text)) {
    return Invalid(kMetadataKey, " is not a map of strings");
  }
  for (const auto& [key, value] : entry.GetObject()) metadata[TextOf(key)] = TextOf(value);
  return metadata;
}

// The format requires every byte of data to belong to exactly one tensor.
absl::StatusOr<int64_t> MeasureData(const Header& header) {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  ranges.reserve(header.entries.size());
  for (const auto& [name, entry] : header.entries) ranges.emplace_back(entry.offset, entry.bytes);
  std::ranges::sort(ranges);
  int64_t end = 0;
  for (const auto& [offset, bytes] : ranges) {
    if (offset != end) return Invalid("tensors overlap or leave a gap");
    end += bytes;
  }
  return end;
}

// A document takes many times the memory of its text. So this first pass, which keeps nothing,
// stops at one that is deeper or has more values than any real header.
absl::Status CheckJsonBounds(std::string_view text) {
  constexpr int kMaxDepth = 16;
  constexpr int kMaxValues = 1 << 22;
  int depth = 0;
  int values = 0;
  bool in_string = false;
  for (size_t index = 0; index < text.size(); ++index) {
    const char letter = text[index];
    if (letter == '\\') ++index;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > kMaxDepth) {
      return Invalid("the safetensors header is nested more than ", kMaxDepth, " deep");
    }
    if (letter == ',' && ++values > kMaxValues) {
      return Invalid("the safetensors header has more than ", kMaxValues, " values");
    }
  }
  return absl::OkStatus();
}

std::string FormatJson(const Header& header) {
  rapidjson::StringBuffer buffer;
  rapidjson::Writer<rapidjson::StringBuffer> json(buffer);
  const auto write_text = [&](std::string_view text) {
    json.String(text.data(), static_cast<rapidjson::SizeType>(text.size()));
  };
  const auto write_sizes = [&](std::string_view key, const std::vector<int64_t>& sizes) {
    write_text(key);
    json.StartArray();
    for (const int64_t size : sizes) json.Int64(size);
    json.EndArray();
  };

  json.StartObject();
  if (!header.metadata.empty()) {
    write_text(kMetadataKey);
    json.StartObject();
    for (const auto& [key, value] : header.metadata) {
      write_text(key);
      write_text(value);
    }
    json.EndObject();
  }
  for (const auto& [name, entry] : header.entries) {
    write_text(name);
    json.StartObject();
    write_sizes("data_offsets", {entry.offset, entry.offset + entry.bytes});
    write_text("dtype");
    write_text(entry.dtype.name());
    write_sizes("shape", entry.shape);
    json.EndObject();
  }
  json.EndObject();
  return {buffer.GetString(), buffer.GetSize()};
}

absl::Status ClaimsTooMuch(uint64_t length) {
  return Invalid("truncated or not a safetensors file: it claims a header of ", length, " bytes");
}

}  // namespace

absl::StatusOr<int64_t> ParseHeaderSize(std::span<const std::byte> prefix, int64_t max_json_bytes) {
  if (std::ssize(prefix) < kLengthBytes) return Invalid("too short to be a safetensors file");
  uint64_t length = 0;
  std::memcpy(&length, prefix.data(), kLengthBytes);
  if (std::cmp_greater(length, max_json_bytes)) return ClaimsTooMuch(length);
  return kLengthBytes + static_cast<int64_t>(length);
}

absl::StatusOr<Header> ParseHeader(std::span<const std::byte> prefix) {
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ParseHeaderSize(prefix));
  if (size > std::ssize(prefix)) return ClaimsTooMuch(size - kLengthBytes);
  const std::string_view text(reinterpret_cast<const char*>(prefix.data()) + kLengthBytes,
                              size - kLengthBytes);
  ABSL_RETURN_IF_ERROR(CheckJsonBounds(text));
  rapidjson::Document object;
  object.Parse<rapidjson::kParseValidateEncodingFlag>(text.data(), text.size());
  if (!object.IsObject()) return Invalid("the safetensors header is not a JSON object");

  Header header;
  for (const auto& [key, value] : object.GetObject()) {
    const std::string name = TextOf(key);
    if (name == kMetadataKey) {
      ABSL_ASSIGN_OR_RETURN(header.metadata, ParseMetadata(value));
    } else {
      absl::StatusOr<Entry> entry = ParseEntry(value);
      if (!entry.ok()) return Invalid("tensor '", name, "': ", entry.status().message());
      header.entries.insert_or_assign(name, *std::move(entry));
    }
  }
  ABSL_ASSIGN_OR_RETURN(header.data_bytes, MeasureData(header));
  return header;
}

std::string FormatHeader(const Header& header) {
  std::string text = FormatJson(header);
  text.resize(RoundUp(std::ssize(text), kLengthBytes), ' ');  // Other readers expect aligned data.
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

absl::StatusOr<std::string> FormatHeader(const Tensors& tensors, const Metadata& metadata) {
  if (tensors.contains(kMetadataKey)) return Invalid("no tensor may be named ", kMetadataKey);
  Header header{.metadata = metadata};
  for (const auto& [name, tensor] : tensors) {
    Entry entry{tensor.dtype, tensor.shape, header.data_bytes, std::ssize(tensor.data)};
    if (absl::Status size = CheckSize(entry); !size.ok()) {
      return Invalid("tensor '", name, "': ", size.message());
    }
    header.data_bytes += entry.bytes;
    header.entries.emplace(name, std::move(entry));
  }
  return FormatHeader(header);
}

absl::StatusOr<Contents> Parse(std::span<const std::byte> file) {
  ABSL_ASSIGN_OR_RETURN(Header header, ParseHeader(file));
  const std::span<const std::byte> data = file.subspan(*ParseHeaderSize(file));
  for (const auto& [name, entry] : header.entries) {
    if (entry.offset <= std::ssize(data) && std::ssize(data) < entry.offset + entry.bytes) {
      return Invalid("the file is truncated in tensor '", name, "': it has ", data.size(),
                     " bytes of data, not ", header.data_bytes);
    }
  }
  if (header.data_bytes < std::ssize(data)) {
    return Invalid(data.size() - header.data_bytes, " bytes follow the last tensor");
  }

  Contents contents{.metadata = std::move(header.metadata)};
  for (auto& [name, entry] : header.entries) {
    contents.tensors.emplace(
        name, Tensor{entry.dtype, std::move(entry.shape), data.subspan(entry.offset, entry.bytes)});
  }
  return contents;
}

}  // namespace rondo::safetensors
