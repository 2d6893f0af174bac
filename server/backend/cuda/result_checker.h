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

// Sets TokenRun::not_finite for one lane's batches. A kernel looks at the results after they have
// been copied out. If they are few and on the host, the host looks instead, which is quicker than a
// launch.
class ResultChecker {
 public:
  explicit ResultChecker(std::span<const std::byte> staging) : staging_(staging) {}

  absl::Status Allocate(const BackendOptions& options);

  // Call these in order for each batch, and the last once its work has ended. `downloads` is empty,
  // or has each run's copy from the device to its output.
  void Plan(const ResultProbes& model, std::span<const TokenRun> runs,
            std::span<const Transfer> downloads = {});
  void AddTo(Work& work) const;
  void Report();

 private:
  std::span<const std::byte> staging_;
  PinnedArray<FiniteCheck> checks_;  // One for each probe, unless the host looks.
  std::vector<Probe> probes_;
  bool on_host_ = true;
};

}  // namespace rondo::cuda
