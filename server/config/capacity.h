// What the limits come to for each model. All of it requires that state_pool_bytes is known.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"
#include "server/config/config.h"
#include "server/core/limits.h"

namespace rondo {

struct Capacity {
  std::vector<ModelPlan> plans;
  // How many sessions of a model fit if no other model has any.
  std::vector<int64_t> sessions;
  // The longest append to a model that fits one message.
  std::vector<int64_t> append_tokens;
};

// Fails, naming the key, if a limit leaves some model unable to work.
absl::StatusOr<Capacity> PlanCapacity(const Config& config);

// Adds what only the back end knows: which prefills may not be sliced.
void FitToBackend(const Limits& limits, const Backend& backend, Capacity& capacity);

// What a back end needs in order to run an engine under this config.
BackendOptions MakeBackendOptions(const Config& config);

}  // namespace rondo
