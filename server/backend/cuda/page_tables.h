#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/attention/launch.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/mirror.h"

namespace rondo::cuda {

// What a network's attention layers share for a batch: each row's position and pages, and a
// workspace. They lie at fixed addresses on the device, so one graph serves contexts of any length.
class PageTables {
 public:
  // Of the device's memory.
  static int64_t MostBytes(const Network& network, const BackendOptions& options);

  absl::Status Allocate(const Network& network, const BackendOptions& options, const Gpu& gpu);

  // Describes `rows` rows: the tokens of the runs, of which those that decode come first, and then
  // padding. Returns what brings the device's copies up to date.
  std::array<Transfer, 2> Plan(std::span<const TokenRun> runs, int rows);

  // The last plan's.
  std::span<const PrefillRun> prefills() const { return prefills_; }
  TokenPlace PlaceOf(int row) const { return places_[row]; }

  const TokenPlace* places() const { return places_.device(); }
  std::span<std::byte> workspace() const { return {workspace_.get(), workspace_bytes_}; }

 private:
  TokenPlace AddTable(const TokenRun& run);

  int64_t window_pages_ = 0;
  Mirror<Page> pages_;
  Mirror<TokenPlace> places_;
  std::vector<PrefillRun> prefills_;
  DeviceArray<std::byte> workspace_;
  size_t workspace_bytes_ = 0;
};

}  // namespace rondo::cuda
