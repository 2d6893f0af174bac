// Where the attention layers with a sliding window find their pages during one batch.
//
// Attention stores all of a run's keys before it reads any, and a long run has more than a ring can
// hold (kernels/window_ring.h). So only a run's last pages lie in the ring of its write slot, where
// they are to stay. The earlier ones lie in scratch memory until the batch ends. A decode within
// one slot needs no scratch and no copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/window_ring.h"
#include "server/backend/backend.h"

namespace rondo {

// A copy within the pool. All three are in bytes.
struct PoolCopy {
  int64_t from;
  int64_t to;
  int64_t bytes;
};

class WindowPlan {
 public:
  // A run's page table: where each page that it reads or writes lies in the pool.
  struct Table {
    int64_t first_page;  // Which page of the session is pages[0].
    std::span<const Page> pages;
  };

  static int64_t ScratchBytes(const WindowRing& ring, const BackendOptions& options) {
    return options.max_batch_tokens / kPageTokens * ring.page_bytes;
  }

  WindowPlan() = default;
  // `scratch` is where ScratchBytes start in the pool. With an empty ring there is nothing to plan.
  WindowPlan(const WindowRing& ring, std::span<const TokenRun> runs, Slot scratch);

  Table TableOf(size_t run) const;

  // To run before the batch. They bring each run's earlier tokens from its read slot.
  const std::vector<PoolCopy>& copies_before() const { return before_; }
  // To run after the batch. They fill the rings of the runs' checkpoints.
  const std::vector<PoolCopy>& copies_after() const { return after_; }

 private:
  struct Range {
    int64_t first_page;
    size_t begin;  // In `pages_`.
    size_t count;
  };

  void Add(const TokenRun& run);
  void AddCopy(Page from, Page to, std::vector<PoolCopy>& copies) const;

  WindowRing ring_;
  int64_t next_scratch_ = 0;
  std::vector<Range> ranges_;  // By run.
  std::vector<Page> pages_;
  std::vector<PoolCopy> before_;
  std::vector<PoolCopy> after_;
};

}  // namespace rondo
