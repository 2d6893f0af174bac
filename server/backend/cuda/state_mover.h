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

namespace rondo::cuda {

// What it takes to move a model's states.
struct StateForm {
  int64_t slot_bytes() const { return layout.slot_bytes(); }

  StateLayout layout;
  std::vector<OperatorView> recurrences;  // One for each of the map's.
};

// Exports, imports and forks for one lane. A form must outlive the work.
class StateMover {
 public:
  // `scratch` is the lane's own, and holds a slot of any model at least.
  StateMover(const Gpu& gpu, float* pool, Slot scratch, int64_t scratch_bytes)
      : gpu_(gpu), pool_(pool), scratch_(scratch), scratch_bytes_(scratch_bytes) {}

  absl::Status Allocate(const BackendOptions& options);

  Work Export(const StateForm& form, ExportJob job, const JournalPlanner& planner);
  Work Import(const StateForm& form, ImportJob job, JournalPlanner& planner) const;
  Work Fork(const StateForm& form, const ForkJob& job, JournalPlanner& planner) const;

 private:
  // `settles` are those of the states, and `on_device` is a copy of them.
  absl::Status ExportGroup(const StateForm& form, std::span<const StateTransfer> states,
                           std::span<const Segment> settles, const Segment* on_device,
                           cudaStream_t stream) const;
  absl::Status ImportOne(const StateForm& form, const StateTransfer& transfer,
                         cudaStream_t stream) const;

  Gpu gpu_;
  float* pool_;
  Slot scratch_;
  int64_t scratch_bytes_;
  Mirror<Segment> settles_;
};

}  // namespace rondo::cuda
