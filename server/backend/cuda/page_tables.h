#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/attention/launch.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/mirror.h"
#include "server/backend/window_plan.h"

namespace rondo::cuda {

// Each row's position and page table, and the prefills among those rows.
struct RowPlaces {
  const TokenPlace* places = nullptr;
  std::span<const PrefillRun> prefills;
};

// What a network's attention layers share for a batch: each row's position and pages, and a
// workspace. They lie at fixed addresses on the device, so one graph serves contexts of any length.
class PageTables {
 public:
  static constexpr int kUploads = 4;  // The most that Plan returns.

  // An upper bound on the device memory that it needs.
  static int64_t MostBytes(const Network& network, const BackendOptions& options);

  absl::Status Allocate(const Network& network, const BackendOptions& options, const Gpu& gpu);

  // Describes `rows` rows: the tokens of the runs, of which those that decode come first, and then
  // padding. Returns what brings the device's copies up to date.
  std::vector<Transfer> Plan(std::span<const TokenRun> runs, const WindowPlan& windows, int rows);

  // The last plan's tables, for layers with full attention and for those with a sliding window.
  RowPlaces in_pages() const { return pages_ ? pages_->Places() : RowPlaces{}; }
  RowPlaces in_rings() const { return rings_ ? rings_->Places() : RowPlaces{}; }
  TokenPlace PlaceOf(int row) const { return pages_->places[row]; }

  std::span<std::byte> workspace() const { return {workspace_.get(), workspace_bytes_}; }

 private:
  struct Table {
    absl::Status Allocate(int64_t most_pages, int most_rows);
    void Add(const TokenRun& run, const WindowPlan::Table& seen);
    RowPlaces Places() const { return {places.device(), prefills}; }

    Mirror<Page> pages;
    Mirror<TokenPlace> places;
    std::vector<PrefillRun> prefills;
  };

  // Each is there only if some layer needs it.
  std::optional<Table> pages_;
  std::optional<Table> rings_;
  DeviceArray<std::byte> workspace_;
  size_t workspace_bytes_ = 0;
};

}  // namespace rondo::cuda
