#include "server/store/snapshot_decoder.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace rondo {
namespace {

// A value of a sliding window's keys and values, and the tensor that has it.
struct WindowValue {
  std::string_view tensor;
  float value;
};

std::optional<WindowValue> FindInWindows(const SnapshotLayout& layout,
                                         std::span<const std::byte> state, auto matches) {
  for (const auto& [name, shape, in_ring] : layout.tensors) {
    const int64_t count = NumElements(shape);
    for (int64_t index = 0; in_ring && index < count; ++index) {
      const float value = LoadElement(DType::kFp32, state.data(), index);
      if (matches(value)) return WindowValue{name, value};
    }
    state = state.subspan(count * SizeOf(DType::kFp32));
  }
  return std::nullopt;
}

// A file without metadata starts at position 0, so an import would drop its windows' tokens.
absl::Status CheckWindowsAreEmpty(const SnapshotLayout& layout, std::span<const std::byte> state) {
  const auto found = FindInWindows(layout, state, [](float value) { return value != 0; });
  if (!found) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("tensor '", found->tensor, "' has the value ", found->value,
                   ", but a sliding window is all zeros at position 0, where a file without "
                   "metadata starts"));
}

// The snapshot may come from the same model in a dtype with a wider range.
absl::Status CheckWindowsFitDType(const SnapshotLayout& layout, std::span<const std::byte> state) {
  if (layout.pages.dtype != DType::kFp16) return absl::OkStatus();
  constexpr float kMaxFp16 = 65504;
  const auto found = FindInWindows(layout, state, [](float value) {
    return std::isfinite(value) && std::abs(value) > kMaxFp16;
  });
  if (!found) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("tensor '", found->tensor, "' has the value ",
                                            found->value, ", which is not finite in fp16"));
}

}  // namespace

SnapshotDecoder::SnapshotDecoder(SnapshotLayout layout, std::span<std::byte> state,
                                 int64_t first_page, int64_t max_header_bytes)
    : layout_(std::move(layout)),
      state_(state),
      max_header_bytes_(max_header_bytes),
      page_index_(first_page) {}

absl::Status SnapshotDecoder::Feed(std::span<const std::byte>& bytes) {
  if (!header_) {
    ABSL_RETURN_IF_ERROR(FeedHeader(bytes));
  }
  while (!bytes.empty()) {
    if (unfilled_.empty()) return CorruptSnapshot("bytes follow the last tensor");
    Region& region = unfilled_.back();
    int64_t count = std::min(std::ssize(bytes), region.bytes);
    if (region.to != nullptr) {
      region.to = std::copy_n(bytes.data(), count, region.to);
    } else {
      if (page_ == nullptr) break;
      count = std::min(count, file_pages_.bytes() - page_filled_);
      ABSL_RETURN_IF_ERROR(FeedPage(bytes.first(count)));
    }
    bytes = bytes.subspan(count);
    region.bytes -= count;
    if (region.bytes == 0) unfilled_.pop_back();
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
  if (!size.ok()) {
    return CorruptSnapshot(
        absl::StrCat(size.status().message(), ", and the limit is ", max_header_bytes_));
  }
  if (!gather(*size)) return absl::OkStatus();

  ABSL_ASSIGN_OR_RETURN(safetensors::Header header, ParseSnapshotHeader(prefix_));
  ABSL_ASSIGN_OR_RETURN(const SnapshotExtent extent, CheckSnapshotHeader(layout_, header));
  if (extent.first_page != page_index_) {
    return absl::DataLossError(
        absl::StrCat("the snapshot is not whole: it is a file of a state folder, and its first ",
                     extent.first_page, " pages are in another. Export the session instead"));
  }
  position_ = extent.position;
  header_ = std::move(header);
  prefix_ = std::vector<std::byte>();
  PlanRegions();
  return absl::OkStatus();
}

void SnapshotDecoder::PlanRegions() {
  const safetensors::Header places = layout_.Places();
  std::map<int64_t, Region, std::greater<>> by_offset;
  for (const auto& [name, entry] : header_->entries) {
    if (entry.bytes == 0) continue;
    std::byte* to = nullptr;
    if (name == kChecksumsTensor) {
      to = reinterpret_cast<std::byte*>(&checksums_);
    } else if (name != kPagesTensor) {
      to = &state_[places.entries.at(name).offset];
    }
    by_offset[entry.offset] = {to, entry.bytes};
  }
  for (const auto& [offset, region] : by_offset) unfilled_.push_back(region);

  file_pages_ = layout_.pages.As(PageDTypeOf(*header_));
  if (file_pages_.dtype != layout_.pages.dtype) unconverted_.resize(file_pages_.bytes());
}

// `bytes` lie within one page.
absl::Status SnapshotDecoder::FeedPage(std::span<const std::byte> bytes) {
  std::byte* const as_in_file = unconverted_.empty() ? page_ : unconverted_.data();
  std::ranges::copy(bytes, as_in_file + page_filled_);
  pages_checksum_.Add(bytes);
  page_filled_ += std::ssize(bytes);
  if (page_filled_ < file_pages_.bytes()) return absl::OkStatus();

  file_pages_.ClearStaleRows(static_cast<int64_t>(position_), page_index_++, as_in_file);
  page_filled_ = 0;
  std::byte* const page = std::exchange(page_, nullptr);
  if (page == as_in_file) return absl::OkStatus();
  return layout_.pages.Convert(file_pages_.dtype, as_in_file, page);
}

std::optional<uint64_t> SnapshotDecoder::position() const {
  return header_ ? std::optional(position_) : std::nullopt;
}

absl::Status SnapshotDecoder::Finish() const {
  if (!header_) {
    return absl::DataLossError(absl::StrCat(
        "the snapshot is truncated: it ends in its header, after ", prefix_.size(), " bytes"));
  }
  if (!unfilled_.empty()) {
    int64_t missing = 0;
    for (const Region& region : unfilled_) missing += region.bytes;
    return absl::DataLossError(absl::StrCat("the snapshot is truncated: it lacks ", missing,
                                            " of its ", header_->data_bytes, " bytes of data"));
  }
  if (IsBare(header_->metadata)) return CheckWindowsAreEmpty(layout_, state_);
  const SnapshotChecksums actual{layout_.StateChecksum(state_), pages_checksum_.value()};
  const bool intact = layout_.pages.empty()
                          ? ValueOf(header_->metadata, kDataChecksumKey) == HexOf(actual.state)
                          : checksums_ == actual;
  return intact ? CheckWindowsFitDType(layout_, state_)
                : CorruptSnapshot("its data does not match its checksum");
}

}  // namespace rondo
