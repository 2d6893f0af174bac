#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/finite.h"
#include "kernels/cuda/launch.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/handles.h"
#include "server/backend/cuda/lane.h"
#include "server/backend/result_probes.h"

namespace rondo::cuda {

// Sets TokenRun::not_finite for one lane's batches. A kernel checks the results after they have
// been copied out. If they are few and in host memory, the host checks them instead, which is
// quicker than a launch.
class ResultChecker {
 public:
  explicit ResultChecker(std::span<const std::byte> staging) : staging_(staging) {}

  absl::Status Allocate(const BackendOptions& options);

  // For each batch, call Plan and AddTo, and then Report once its work has ended. `downloads` is
  // empty, or has each run's copy from the device to its output.
  void Plan(const ResultProbes& model, std::span<const TokenRun> runs,
            std::span<const Transfer> downloads = {});
  void AddTo(Work& work) const;
  void Report();

 private:
  std::span<const std::byte> staging_;
  PinnedArray<FiniteCheck> checks_;  // One for each probe, unless the host checks.
  std::vector<Probe> probes_;
  bool on_host_ = true;
};

}  // namespace rondo::cuda
