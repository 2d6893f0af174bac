#include "safetensors/header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/round_up.h"

namespace rondo::safetensors {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxJsonBytes = 100'000'000;  // The format's own limit.
constexpr std::string_view kMetadataKey = "__metadata__";

// In the order of DType.
constexpr std::array<std::string_view, 3> kDTypeNames = {"BF16", "F16", "F32"};

template <typename... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

absl::Status CheckSize(const Tensor& tensor) {
  int64_t bytes = SizeOf(tensor.dtype);
  const bool valid = std::ranges::all_of(tensor.shape, [&](int64_t size) {
    return size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
  });
  if (valid && std::cmp_equal(bytes, tensor.data.size())) return absl::OkStatus();
  return Invalid(tensor.data.size(), " bytes do not make a ", NameOf(tensor.dtype), " [",
                 absl::StrJoin(tensor.shape, ", "), "]");
}

std::optional<std::vector<int64_t>> ParseSizes(const json& entry, std::string_view key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const json& size : *list) {
    if (!size.is_number_unsigned() || !std::in_range<int64_t>(size.get<uint64_t>())) {
      return std::nullopt;
    }
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

absl::StatusOr<Tensor> ParseTensor(const json& entry, std::span<const std::byte> data) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) return Invalid("it has no dtype");
  const auto& dtype_name = dtype->get_ref<const std::string&>();
  const auto* const known = std::ranges::find(kDTypeNames, dtype_name);
  if (known == kDTypeNames.end()) {
    return Invalid("dtype ", dtype_name, " is not one of ", absl::StrJoin(kDTypeNames, ", "));
  }

  auto shape = ParseSizes(entry, "shape");
  if (!shape) return Invalid("shape is not a list of sizes");

  const auto offsets = ParseSizes(entry, "data_offsets");
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    return Invalid("data_offsets is not a range");
  }
  if (offsets->back() > std::ssize(data)) {
    return Invalid("the file is truncated: it has ", data.size(), " bytes of data, not ",
                   offsets->back());
  }

  Tensor tensor{.dtype = static_cast<DType>(known - kDTypeNames.begin()),
                .shape = *std::move(shape),
                .data = data.first(offsets->back()).subspan(offsets->front())};
  ABSL_RETURN_IF_ERROR(CheckSize(tensor));
  return tensor;
}

absl::StatusOr<Metadata> ParseMetadata(const json& entry) {
  if (entry.is_null()) return Metadata();
  if (!entry.is_object() ||
      !std::all_of(entry.begin(), entry.end(), std::mem_fn(&json::is_string))) {
    return Invalid(kMetadataKey, " is not a map of strings");
  }
  return entry.get<Metadata>();
}

// The format requires every byte of data to belong to exactly one tensor.
absl::Status CheckCoverage(const Tensors& tensors, std::span<const std::byte> data) {
  std::vector<std::pair<const std::byte*, size_t>> ranges;
  for (const auto& [name, tensor] : tensors) {
    ranges.emplace_back(tensor.data.data(), tensor.data.size());
  }
  std::ranges::sort(ranges);
  for (const auto& [start, size] : ranges) {
    if (start != data.data()) return Invalid("tensors overlap or leave a gap");
    data = data.subspan(size);
  }
  if (!data.empty()) return Invalid(data.size(), " bytes follow the last tensor");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Contents> Parse(std::span<const std::byte> file) {
  if (file.size() < kLengthBytes) return Invalid("too short to be a safetensors file");
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > std::min<uint64_t>(file.size() - kLengthBytes, kMaxJsonBytes)) {
    return Invalid("truncated or not a safetensors file: it claims a header of ", length, " bytes");
  }
  const std::string_view text(reinterpret_cast<const char*>(file.data()) + kLengthBytes, length);
  const json header = json::parse(text, /*cb=*/nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return Invalid("the safetensors header is not a JSON object");

  const std::span<const std::byte> data = file.subspan(kLengthBytes + length);
  Contents contents;
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadataKey) {
      ABSL_ASSIGN_OR_RETURN(contents.metadata, ParseMetadata(entry));
    } else {
      absl::StatusOr<Tensor> tensor = ParseTensor(entry, data);
      if (!tensor.ok()) return Invalid("tensor '", name, "': ", tensor.status().message());
      contents.tensors.emplace(name, *std::move(tensor));
    }
  }
  ABSL_RETURN_IF_ERROR(CheckCoverage(contents.tensors, data));
  return contents;
}

absl::StatusOr<std::string> FormatHeader(const Tensors& tensors, const Metadata& metadata) {
  if (tensors.contains(kMetadataKey)) return Invalid("no tensor may be named ", kMetadataKey);
  json header = json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    if (absl::Status size = CheckSize(tensor); !size.ok()) {
      return Invalid("tensor '", name, "': ", size.message());
    }
    header[name] = {{"dtype", kDTypeNames[static_cast<size_t>(tensor.dtype)]},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + tensor.data.size()}}};
    offset += tensor.data.size();
  }

  std::string text = header.dump(-1, ' ', /*ensure_ascii=*/false, json::error_handler_t::replace);
  text.resize(RoundUp(text.size(), kLengthBytes), ' ');  // Other readers expect aligned data.
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace rondo::safetensors
