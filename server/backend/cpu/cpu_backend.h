#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"

namespace rondo {

// Runs jobs on `threads` of the host's threads, or with 0 on one for each core that the process may
// use. Their number changes no result. The pool is address space until sessions touch it.
absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const BackendOptions& options,
                                                        int threads = 0);

// The memory that the CPU back end takes for a network's matrices.
int64_t CpuWeightBytes(const Network& network);

}  // namespace rondo
