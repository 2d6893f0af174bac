#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/operator_view.h"
#include "server/backend/cuda/batch_plan.h"
#include "server/backend/cuda/handles.h"
#include "server/backend/journal_planner.h"
#include "tests/support/random_operator.h"

namespace rondo::test {

// One batch that lives on the GPU, too large to build on the host. Its tokens repeat a random
// pattern of prime length, and its sessions start from one random state.
class GpuWorkload {
 public:
  struct Options {
    Operator op;
    std::vector<int> lengths;  // One for each session.
    int copies = 1;            // Of the whole batch, each with its own memory.
    bool draft = false;
    std::optional<int> spans;  // Of a prefill, instead of the kernel's own choice.
  };

  // A planned step of one copy, which can be launched or captured.
  struct Step {
    cuda::BatchPlan plan;
    cuda::BatchPlan::Memory memory;
    cuda::DeviceArray<Segment> segments;
  };

  static absl::StatusOr<GpuWorkload> Make(Options options);

  absl::StatusOr<Step> PlanStep(int copy);
  absl::Status Launch(const Step& step, cudaStream_t stream) const;

  // Runs `steps` steps of the last copy, which must be fresh, and compares the last head of its
  // last session with the reference: those lie furthest into every buffer.
  absl::Status Verify(int steps);

 private:
  explicit GpuWorkload(Options options);

  absl::Status Fill();
  Slot SlotOf(int copy, size_t session) const;

  Options options_;
  Phase phase_;
  int64_t tokens_;  // In one copy.
  Tokens pattern_;
  std::vector<float> initial_;
  JournalPlanner planner_;
  cuda::Gpu gpu_{};
  OperatorView view_{};
  cuda::DeviceArray<float> parameters_;
  cuda::DeviceArray<float> pool_;
  cuda::DeviceArray<std::byte> input_;
  cuda::DeviceArray<std::byte> output_;
};

}  // namespace rondo::test
