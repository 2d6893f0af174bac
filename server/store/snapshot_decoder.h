#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "safetensors/header.h"
#include "server/base/checksum.h"
#include "server/store/snapshot.h"

namespace rondo {

// Takes a snapshot in pieces of any size, and copies each straight to its place in the state or in
// a page. Pages come out in the model's dtype, with zeros past the last token. It checks
// values only where an import would change them: that keys and values fit that dtype, and that a
// file without metadata has no tokens in a sliding window. Errors are as in snapshot.h.
//
// One thread at a time; after an error, only destroy it.
class SnapshotDecoder {
 public:
  static constexpr int64_t kMaxHeaderBytes = 1 << 20;

  // `state` has the size of the layout's tensors, and outlives the decoder. The file's pages must
  // start with `first_page`.
  SnapshotDecoder(SnapshotLayout layout, std::span<std::byte> state, int64_t first_page = 0,
                  int64_t max_header_bytes = kMaxHeaderBytes);

  // Takes from the front of `bytes`, and refuses a file as soon as its header shows a reason to. If
  // it leaves any bytes, they start a page: the page before is whole, and GiveRoom must come next.
  absl::Status Feed(std::span<const std::byte>& bytes);
  void GiveRoom(std::byte* page) { page_ = page; }

  // Once the header has passed its checks.
  std::optional<uint64_t> position() const;
  int64_t pages() const { return layout_.PagesAt(position_).held; }

  // After the last piece. Only if it succeeds can the state and the pages be trusted.
  absl::Status Finish() const;

 private:
  // What is left of one of the file's tensors.
  struct Region {
    std::byte* to;  // Null for the pages.
    int64_t bytes;
  };

  absl::Status FeedHeader(std::span<const std::byte>& bytes);
  void PlanRegions();
  absl::Status FeedPage(std::span<const std::byte> bytes);

  const SnapshotLayout layout_;
  const std::span<std::byte> state_;
  const int64_t max_header_bytes_;

  std::vector<std::byte> prefix_;  // Until the header is whole.
  std::optional<safetensors::Header> header_;
  uint64_t position_ = 0;
  std::vector<Region> unfilled_;  // The next to be filled is at the back.
  SnapshotChecksums checksums_;   // As the file gives them.

  PageLayout file_pages_;
  int64_t page_index_;
  std::byte* page_ = nullptr;
  int64_t page_filled_ = 0;             // In the file's bytes.
  std::vector<std::byte> unconverted_;  // A page, if the file has another dtype than the model.
  Checksum pages_checksum_;
};

}  // namespace rondo
