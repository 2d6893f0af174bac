#include "server/store/snapshot.h"

#include <xxhash.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <ranges>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace rondo {
namespace {

using safetensors::Entry;
using safetensors::Header;
using safetensors::Metadata;

constexpr uint64_t kFormat = 1;

constexpr std::string_view kPrefix = "rondo.";
constexpr char kFormatKey[] = "rondo.format";
constexpr char kPositionKey[] = "rondo.position";
constexpr char kDataChecksumKey[] = "rondo.data_checksum";
constexpr char kChecksumKey[] = "rondo.checksum";

// A file's text as it may appear in a message.
std::string Printable(std::string_view text) {
  constexpr size_t kMaxLength = 200;
  return absl::StrCat(absl::CHexEscape(text.substr(0, kMaxLength)),
                      text.size() > kMaxLength ? "..." : "");
}

template <typename... Pieces>
absl::Status Corrupt(const Pieces&... cause) {
  return absl::DataLossError(absl::StrCat("the snapshot is corrupt: ", cause...));
}

template <typename... Pieces>
absl::Status BadTensor(std::string_view name, const Pieces&... problem) {
  return absl::InvalidArgumentError(absl::StrCat("tensor '", Printable(name), "' ", problem...));
}

std::string Hex(uint64_t hash) { return absl::StrCat(absl::Hex(hash, absl::kZeroPad16)); }

// Where a layout's tensors lie in the state.
Header HeaderOf(const SnapshotLayout& layout) {
  Header header;
  for (const auto& [name, shape] : layout.tensors) {
    const int64_t bytes = NumElements(shape) * SizeOf(DType::kFp32);
    header.entries[name] = {DType::kFp32, shape, header.data_bytes, bytes};
    header.data_bytes += bytes;
  }
  return header;
}

// In the order of the names, which other programs keep however they arrange the file.
std::string DataChecksum(const Header& places, std::span<const std::byte> state) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash(XXH3_createState(),
                                                                      XXH3_freeState);
  XXH3_64bits_reset(hash.get());
  for (const auto& [name, place] : places.entries) {
    XXH3_64bits_update(hash.get(), state.data() + place.offset, place.bytes);
  }
  return Hex(XXH3_64bits_digest(hash.get()));
}

std::string MetadataChecksum(const Metadata& metadata) {
  std::string text;
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(kPrefix) && key != kChecksumKey) {
      absl::StrAppend(&text, key, "=", value, "\n");
    }
  }
  return Hex(XXH3_64bits(text.data(), text.size()));
}

// One key is enough, so that damage to another cannot pass a snapshot off as a bare file.
bool IsBare(const Metadata& metadata) {
  return std::ranges::none_of(std::views::keys(metadata),
                              [](const std::string& key) { return key.starts_with(kPrefix); });
}

absl::Status CheckTensors(const SnapshotLayout& layout, const Header& header) {
  const Header expected = HeaderOf(layout);
  for (const auto& [name, place] : expected.entries) {
    const auto found = header.entries.find(name);
    if (found == header.entries.end()) return BadTensor(name, "is missing");
    const Entry& entry = found->second;
    if (entry.dtype != place.dtype) return BadTensor(name, "is ", entry.dtype.name(), ", not F32");
    if (entry.shape != place.shape) {
      return BadTensor(name, "has shape [", Printable(absl::StrJoin(entry.shape, ", ")), "], not [",
                       absl::StrJoin(place.shape, ", "), "]");
    }
  }
  for (const auto& [name, entry] : header.entries) {
    if (!expected.entries.contains(name)) return BadTensor(name, "is not part of the state");
  }
  return absl::OkStatus();
}

}  // namespace

std::string_view ValueOf(const Metadata& metadata, std::string_view key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? std::string_view() : found->second;
}

std::string EncodeSnapshotHeader(const SnapshotLayout& layout, uint64_t position,
                                 std::span<const std::byte> state, Metadata metadata) {
  Header header = HeaderOf(layout);
  metadata[kFormatKey] = absl::StrCat(kFormat);
  metadata[kPositionKey] = absl::StrCat(position);
  metadata[kFingerprintKey] = layout.fingerprint;
  metadata[kDataChecksumKey] = DataChecksum(header, state);
  metadata[kChecksumKey] = MetadataChecksum(metadata);
  header.metadata = std::move(metadata);
  return FormatHeader(header);
}

absl::StatusOr<Header> ParseSnapshotHeader(std::span<const std::byte> prefix) {
  absl::StatusOr<Header> header = safetensors::ParseHeader(prefix);
  if (!header.ok()) return Corrupt(Printable(header.status().message()));
  return header;
}

absl::Status CheckSnapshotMetadata(const Metadata& metadata) {
  // The version comes first, since a later one may change the checksums.
  uint64_t format = 0;
  if (!absl::SimpleAtoi(ValueOf(metadata, kFormatKey), &format) || format == 0) {
    return Corrupt(kFormatKey, " is not a version");
  }
  if (format > kFormat) {
    return absl::UnimplementedError(absl::StrCat("the snapshot has a newer format: version ",
                                                 format, ", and this server reads ", kFormat));
  }
  if (ValueOf(metadata, kChecksumKey) != MetadataChecksum(metadata)) {
    return Corrupt("its metadata does not match its checksum");
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> CheckSnapshotHeader(const SnapshotLayout& layout, const Header& header) {
  uint64_t position = 0;
  if (const Metadata& metadata = header.metadata; !IsBare(metadata)) {
    ABSL_RETURN_IF_ERROR(CheckSnapshotMetadata(metadata));
    const std::string_view fingerprint = ValueOf(metadata, kFingerprintKey);
    if (fingerprint != layout.fingerprint) {
      return absl::FailedPreconditionError(
          absl::StrCat("the snapshot is of another model: its fingerprint is ",
                       Printable(fingerprint), ", not ", layout.fingerprint));
    }
    if (!absl::SimpleAtoi(ValueOf(metadata, kPositionKey), &position)) {
      return Corrupt(kPositionKey, " is not a position");
    }
  }
  ABSL_RETURN_IF_ERROR(CheckTensors(layout, header));
  return position;
}

SnapshotDecoder::SnapshotDecoder(SnapshotLayout layout, std::span<std::byte> state,
                                 int64_t max_header_bytes)
    : layout_(std::move(layout)), state_(state), max_header_bytes_(max_header_bytes) {}

absl::Status SnapshotDecoder::Feed(std::span<const std::byte> bytes) {
  if (!header_) {
    ABSL_RETURN_IF_ERROR(FeedHeader(bytes));
  }
  while (!bytes.empty()) {
    if (unfilled_.empty()) return Corrupt("bytes follow the last tensor");
    std::span<std::byte>& place = unfilled_.back();
    const size_t count = std::min(bytes.size(), place.size());
    std::ranges::copy(bytes.first(count), place.begin());
    bytes = bytes.subspan(count);
    place = place.subspan(count);
    if (place.empty()) unfilled_.pop_back();
  }
  return absl::OkStatus();
}

// Takes from `bytes` what belongs to the header.
absl::Status SnapshotDecoder::FeedHeader(std::span<const std::byte>& bytes) {
  const auto gather = [&](int64_t size) {
    const int64_t count = std::clamp<int64_t>(size - std::ssize(prefix_), 0, std::ssize(bytes));
    prefix_.insert(prefix_.end(), bytes.begin(), bytes.begin() + count);
    bytes = bytes.subspan(count);
    return std::ssize(prefix_) >= size;
  };
  if (!gather(safetensors::kLengthBytes)) return absl::OkStatus();
  const absl::StatusOr<int64_t> size = safetensors::ParseHeaderSize(prefix_, max_header_bytes_);
  if (!size.ok()) return Corrupt(size.status().message(), ", and the limit is ", max_header_bytes_);
  if (!gather(*size)) return absl::OkStatus();

  ABSL_ASSIGN_OR_RETURN(Header header, ParseSnapshotHeader(prefix_));
  ABSL_ASSIGN_OR_RETURN(position_, CheckSnapshotHeader(layout_, header));
  std::map<int64_t, std::span<std::byte>, std::greater<>> by_offset;
  for (const auto& [name, place] : HeaderOf(layout_).entries) {
    if (place.bytes == 0) continue;
    by_offset[header.entries[name].offset] = state_.subspan(place.offset, place.bytes);
  }
  for (const auto& [offset, place] : by_offset) unfilled_.push_back(place);
  header_ = std::move(header);
  prefix_ = std::vector<std::byte>();
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> SnapshotDecoder::Finish() const {
  if (!header_) {
    return absl::DataLossError(absl::StrCat(
        "the snapshot is truncated: it ends in its header, after ", prefix_.size(), " bytes"));
  }
  if (!unfilled_.empty()) {
    size_t missing = 0;
    for (const std::span<std::byte> place : unfilled_) missing += place.size();
    return absl::DataLossError(absl::StrCat("the snapshot is truncated: it lacks ", missing,
                                            " of its ", state_.size(), " bytes of data"));
  }
  const Metadata& metadata = header_->metadata;
  if (!IsBare(metadata) &&
      ValueOf(metadata, kDataChecksumKey) != DataChecksum(HeaderOf(layout_), state_)) {
    return Corrupt("its data does not match its checksum");
  }
  return position_;
}

}  // namespace rondo
