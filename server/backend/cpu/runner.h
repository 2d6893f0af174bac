#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/segment.h"
#include "server/backend/backend.h"
#include "server/backend/cpu/workers.h"
#include "server/backend/program.h"

namespace rondo {

// Runs one program's batches on the CPU, one at a time.
class Runner {
 public:
  virtual ~Runner() = default;

  // There is a segment for each run. Their first_token is ignored.
  virtual void Run(const std::vector<Segment>& segments, const std::vector<TokenRun>& runs) = 0;
};

// `pool` and `workers` must outlive it. A network's weights are copied, and `on_loaded` is told of
// each part of its WeightBytes. A batch may use WindowPlan::ScratchBytes at `scratch`.
std::unique_ptr<Runner> MakeRunner(const Program& program, float* pool, Slot scratch,
                                   Workers& workers, const std::function<void(int64_t)>& on_loaded);

}  // namespace rondo
