// How much each model can hold under the config's limits. Each list is indexed by model.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"
#include "server/backend/model_plan.h"
#include "server/base/limits.h"
#include "server/config/config.h"

namespace rondo {

struct Capacity {
  std::vector<ModelPlan> plans;
  // What fits on the device if no other model has any sessions: how many short ones, and how many
  // tokens in a few long ones. The second is 0 for a model without attention.
  std::vector<int64_t> sessions;
  std::vector<int64_t> tokens;
  // The longest append to a model that fits one message.
  std::vector<int64_t> append_tokens;
};

// Enough for the inputs and outputs of an append of `tokens`, whatever its readout.
int64_t StagedBytes(const Model& model, int64_t tokens);

// The default state pool on a CPU: slots for a few sessions of every model, however large, plus
// each model's KV pages for one full context, up to 4 GiB.
int64_t DefaultCpuPoolBytes(const Config& config);

// Fails, naming the key, if a limit leaves some model unable to work. Requires that
// state_pool_bytes is known. Lowers each max_context_tokens to what fits.
absl::StatusOr<Capacity> PlanCapacity(const Config& config);

// Adds what only the back end knows: which prefills may not be sliced.
void FitToBackend(const Limits& limits, const Backend& backend, Capacity& capacity);

// What a back end needs in order to run an engine under this config, but for its staging_bytes.
BackendOptions MakeBackendOptions(const Config& config);

}  // namespace rondo
