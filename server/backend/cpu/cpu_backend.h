#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"

namespace rondo {

// Runs jobs on the host's cores. The pool is address space until sessions touch it.
absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const BackendOptions& options);

}  // namespace rondo
