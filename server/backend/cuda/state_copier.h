#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/launch.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/lane.h"
#include "server/backend/cuda/mirror.h"
#include "server/backend/journal_planner.h"
#include "server/backend/state_layout.h"
#include "server/backend/window_plan.h"

namespace rondo::cuda {

// A state's layout, and the device's view of each recurrence, which an export needs to replay
// journals.
struct BoundLayout {
  int64_t slot_bytes() const { return layout.slot_bytes(); }

  StateLayout layout;
  std::vector<OperatorView> recurrences;  // One for each of the layout's.
};

// Enqueues copies of whole pages within a pool.
absl::Status CopyPages(float* pool, int64_t page_bytes, std::span<const PageCopy> copies,
                       cudaStream_t stream);
absl::Status CopyInPool(float* pool, std::span<const PoolCopy> copies, cudaStream_t stream);

// Exports, imports and forks for one lane. A layout must outlive the work.
class StateCopier {
 public:
  // `scratch` is the lane's own, and holds a slot of any model at least.
  StateCopier(const Gpu& gpu, float* pool, Slot scratch, int64_t scratch_bytes)
      : gpu_(gpu), pool_(pool), scratch_(scratch), scratch_bytes_(scratch_bytes) {}

  absl::Status Allocate(const BackendOptions& options);

  Work Export(const BoundLayout& bound, ExportJob job, const JournalPlanner& planner);
  Work Import(const BoundLayout& bound, ImportJob job, JournalPlanner& planner) const;
  Work Fork(const BoundLayout& bound, ForkJob job, JournalPlanner& planner) const;

 private:
  // `flushes` has the segment that flushes each state's journal, and `on_device` is a copy of them.
  absl::Status ExportGroup(const BoundLayout& bound, std::span<const StateTransfer> states,
                           std::span<const Segment> flushes, const Segment* on_device,
                           cudaStream_t stream) const;
  absl::Status ImportOne(const BoundLayout& bound, const StateTransfer& transfer,
                         cudaStream_t stream) const;
  // A sliding window is converted to or from its canonical form in the scratch memory, in as many
  // pieces as that takes. Nothing else may use the scratch meanwhile.
  std::vector<RingCopy> RingPieces(const BoundLayout& bound, const StateTransfer& transfer) const;
  absl::Status ExportRing(const BoundLayout& bound, const StateTransfer& transfer,
                          cudaStream_t stream) const;
  absl::Status ImportRing(const BoundLayout& bound, const StateTransfer& transfer,
                          cudaStream_t stream) const;

  Gpu gpu_;
  float* pool_;
  Slot scratch_;
  int64_t scratch_bytes_;
  Mirror<Segment> flushes_;
};

}  // namespace rondo::cuda
