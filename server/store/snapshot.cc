#include "server/store/snapshot.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace rondo {
namespace {

using safetensors::ElementType;
using safetensors::Entry;
using safetensors::Header;
using safetensors::Metadata;

constexpr uint64_t kFormatWithoutPages = 1;
constexpr uint64_t kFormatWithPages = 2;

constexpr std::string_view kPrefix = "rondo.";
constexpr char kFormatKey[] = "rondo.format";
constexpr char kPositionKey[] = "rondo.position";
constexpr char kFirstPageKey[] = "rondo.first_page";
constexpr char kChecksumKey[] = "rondo.checksum";

// Beyond any context, and low enough that the size of so many tokens' pages cannot overflow.
constexpr uint64_t kMaxPagedPosition = uint64_t{1} << 32;

uint64_t FormatOf(const SnapshotLayout& layout) {
  return layout.pages.empty() ? kFormatWithoutPages : kFormatWithPages;
}

// A file's text as it may appear in a message.
std::string Printable(std::string_view text) {
  constexpr size_t kMaxLength = 200;
  return absl::StrCat(absl::CHexEscape(text.substr(0, kMaxLength)),
                      text.size() > kMaxLength ? "..." : "");
}

template <typename... Pieces>
absl::Status BadTensor(std::string_view name, const Pieces&... problem) {
  return absl::InvalidArgumentError(absl::StrCat("tensor '", Printable(name), "' ", problem...));
}

void AddEntry(const std::string& name, ElementType dtype, const Shape& shape, Header& header) {
  const int64_t bytes = NumElements(shape) * (dtype.bits() / 8);
  header.entries[name] = {dtype, shape, header.data_bytes, bytes};
  header.data_bytes += bytes;
}

void AddPageEntries(const SnapshotLayout& layout, SnapshotExtent extent, Header& header) {
  const int64_t count = layout.PagesAt(extent.position).held - extent.first_page;
  AddEntry(kPagesTensor, layout.pages.dtype, {count, layout.pages.elements()}, header);
  AddEntry(kChecksumsTensor, *ElementType::Named("U64"), {2}, header);
}

std::string MetadataChecksum(const Metadata& metadata) {
  std::string text;
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(kPrefix) && key != kChecksumKey) {
      absl::StrAppend(&text, key, "=", value, "\n");
    }
  }
  return HexOf(ChecksumOf(text));
}

absl::Status CheckTensors(const Header& expected, const Header& header) {
  for (const auto& [name, place] : expected.entries) {
    const auto found = header.entries.find(name);
    if (found == header.entries.end()) return BadTensor(name, "is missing");
    const Entry& entry = found->second;
    const bool convertible = name == kPagesTensor && entry.dtype.AsDType();
    if (entry.dtype != place.dtype && !convertible) {
      return BadTensor(name, "is ", entry.dtype.name(), ", not ", place.dtype.name());
    }
    if (entry.shape != place.shape) {
      return BadTensor(name, "has shape [", Printable(absl::StrJoin(entry.shape, ", ")), "], not [",
                       absl::StrJoin(place.shape, ", "), "]");
    }
  }
  for (const auto& [name, entry] : header.entries) {
    if (expected.entries.contains(name)) continue;
    return BadTensor(name, "is not part of the state",
                     name == kPagesTensor && IsBare(header.metadata)
                         ? " at position 0, where a file without metadata starts"
                         : "");
  }
  return absl::OkStatus();
}

absl::StatusOr<SnapshotExtent> ReadExtent(const SnapshotLayout& layout, const Metadata& metadata) {
  SnapshotExtent extent;
  if (!absl::SimpleAtoi(ValueOf(metadata, kPositionKey), &extent.position) ||
      (!layout.pages.empty() && extent.position > kMaxPagedPosition)) {
    return CorruptSnapshot(absl::StrCat(kPositionKey, " is not a position"));
  }
  if (layout.pages.empty() || !metadata.contains(kFirstPageKey)) return extent;
  if (!absl::SimpleAtoi(ValueOf(metadata, kFirstPageKey), &extent.first_page) ||
      extent.first_page < 0 || extent.first_page > layout.PagesAt(extent.position).held) {
    return CorruptSnapshot(absl::StrCat(kFirstPageKey, " is not one of its pages"));
  }
  return extent;
}

}  // namespace

SnapshotLayout SnapshotLayout::Of(std::string fingerprint, const Program& program,
                                  int draft_tokens) {
  const StateLayout state(program);
  return {std::move(fingerprint), state.Tensors(draft_tokens), PageLayout::Of(state), draft_tokens};
}

Header SnapshotLayout::Places() const {
  Header header;
  for (const StateTensor& tensor : tensors) {
    AddEntry(tensor.name, DType::kFp32, tensor.shape, header);
  }
  return header;
}

uint64_t SnapshotLayout::StateChecksum(std::span<const std::byte> state) const {
  Checksum checksum;
  for (const auto& [name, place] : Places().entries) {
    checksum.Add(state.subspan(place.offset, place.bytes));
  }
  return checksum.value();
}

SnapshotEncoder::SnapshotEncoder(const SnapshotLayout& layout, SnapshotExtent extent,
                                 std::span<const std::byte> state, Metadata metadata)
    : pages_(layout.pages),
      position_(extent.position),
      state_checksum_(layout.StateChecksum(state)),
      next_page_(extent.first_page) {
  Header header = layout.Places();
  if (pages_.empty()) {
    metadata[kDataChecksumKey] = HexOf(state_checksum_);
  } else {
    AddPageEntries(layout, extent, header);
  }
  if (extent.first_page > 0) metadata[kFirstPageKey] = absl::StrCat(extent.first_page);
  metadata[kFormatKey] = absl::StrCat(FormatOf(layout));
  metadata[kPositionKey] = absl::StrCat(extent.position);
  metadata[kFingerprintKey] = layout.fingerprint;
  metadata[kChecksumKey] = MetadataChecksum(metadata);
  header.metadata = std::move(metadata);
  header_ = FormatHeader(header);
}

void SnapshotEncoder::AddPage(std::byte* page) {
  pages_.ClearStaleRows(static_cast<int64_t>(position_), next_page_++, page);
  pages_checksum_.Add(std::span(page, pages_.bytes()));
}

std::string SnapshotEncoder::Trailer() const {
  if (pages_.empty()) return "";
  const SnapshotChecksums checksums{.state = state_checksum_, .pages = pages_checksum_.value()};
  return {reinterpret_cast<const char*>(&checksums), sizeof(checksums)};
}

absl::StatusOr<Header> ParseSnapshotHeader(std::span<const std::byte> prefix) {
  absl::StatusOr<Header> header = safetensors::ParseHeader(prefix);
  if (!header.ok()) return CorruptSnapshot(Printable(header.status().message()));
  return header;
}

absl::Status CheckSnapshotMetadata(const SnapshotLayout& layout, const Metadata& metadata) {
  // The version comes first, since a later one may change the checksums.
  uint64_t format = 0;
  if (!absl::SimpleAtoi(ValueOf(metadata, kFormatKey), &format) || format == 0) {
    return CorruptSnapshot(absl::StrCat(kFormatKey, " is not a version"));
  }
  const bool same_model = ValueOf(metadata, kFingerprintKey) == layout.fingerprint;
  if (const uint64_t newest = same_model ? FormatOf(layout) : kFormatWithPages; format > newest) {
    return absl::UnimplementedError(absl::StrCat("the snapshot has a newer format: version ",
                                                 format, ", and this server reads ", newest));
  }
  if (ValueOf(metadata, kChecksumKey) != MetadataChecksum(metadata)) {
    return CorruptSnapshot("its metadata does not match its checksum");
  }
  return absl::OkStatus();
}

absl::StatusOr<SnapshotExtent> CheckSnapshotHeader(const SnapshotLayout& layout,
                                                   const Header& header) {
  SnapshotExtent extent;
  Header expected = layout.Places();
  if (const Metadata& metadata = header.metadata; !IsBare(metadata)) {
    ABSL_RETURN_IF_ERROR(CheckSnapshotMetadata(layout, metadata));
    const std::string_view fingerprint = ValueOf(metadata, kFingerprintKey);
    if (fingerprint != layout.fingerprint) {
      return absl::FailedPreconditionError(
          absl::StrCat("the snapshot is of another model: its fingerprint is ",
                       Printable(fingerprint), ", not ", layout.fingerprint));
    }
    ABSL_ASSIGN_OR_RETURN(extent, ReadExtent(layout, metadata));
    if (!layout.pages.empty()) AddPageEntries(layout, extent, expected);
  }
  ABSL_RETURN_IF_ERROR(CheckTensors(expected, header));
  return extent;
}

// One key is enough, so that damage to another cannot pass a snapshot off as a bare file.
bool IsBare(const Metadata& metadata) {
  return std::ranges::none_of(std::views::keys(metadata),
                              [](const std::string& key) { return key.starts_with(kPrefix); });
}

DType PageDTypeOf(const Header& header) {
  const auto pages = header.entries.find(kPagesTensor);
  return pages == header.entries.end() ? DType::kFp32 : *pages->second.dtype.AsDType();
}

std::string_view ValueOf(const Metadata& metadata, std::string_view key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? std::string_view() : found->second;
}

absl::Status CorruptSnapshot(std::string_view cause) {
  return absl::DataLossError(absl::StrCat("the snapshot is corrupt: ", cause));
}

}  // namespace rondo
