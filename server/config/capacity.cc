#include "server/config/capacity.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "kernels/round_up.h"
#include "kernels/segment.h"
#include "kernels/slot.h"

namespace rondo {
namespace {

absl::Status TooSmall(std::string_view key, int64_t value, const Model& model, int64_t needed,
                      std::string_view purpose) {
  return absl::InvalidArgumentError(absl::StrCat("limits.", key, " is ", value, ", but model '",
                                                 model.name, "' needs ", needed, " for ", purpose));
}

int64_t SpareSlots(const Config& config, int64_t slot_bytes) {
  if (config.limits.prefill_slots > 0) return config.limits.prefill_slots;
  // Enough to fill a batch with short prefills, from at most a sixteenth of the pool.
  const int64_t share = config.limits.state_pool_bytes / 16 / std::ssize(config.models);
  return std::clamp<int64_t>(share / slot_bytes, 1, 64);
}

absl::StatusOr<ModelPlan> PlanModel(const Config& config, const Model& model) {
  const Limits& limits = config.limits;
  const int64_t chunk_bytes = kChunkTokens * (model.input_bytes + model.output_bytes);
  if (limits.max_batch_bytes < chunk_bytes) {
    return TooSmall("max_batch_bytes", limits.max_batch_bytes, model, chunk_bytes,
                    "one chunk of a prefill");
  }
  const int64_t state_bytes = StateBytes(model.op.spec);
  if (limits.transfer_bytes < state_bytes) {
    return TooSmall("transfer_bytes", limits.transfer_bytes, model, state_bytes, "one state");
  }
  const int64_t slot_bytes = SlotBytes(model.op.spec);
  return ModelPlan{.slot_bytes = slot_bytes,
                   .input_bytes = model.input_bytes,
                   .output_bytes = model.output_bytes,
                   .slice_tokens = std::min(limits.prefill_slice_tokens,
                                            limits.max_batch_bytes / chunk_bytes * kChunkTokens),
                   .spare_slots = SpareSlots(config, slot_bytes)};
}

absl::StatusOr<int64_t> LongestAppend(const Limits& limits, const Model& model) {
  constexpr int64_t kEnvelopeBytes = 1024;  // The longest names and ids, and the tensors' shapes.
  int64_t dense_input_bytes = 0;
  for (const InputTensor& input : model.inputs) {
    dense_input_bytes += NumElements(input.shape) * SizeOf(model.op.spec.dtype);
  }
  const int64_t wire_bytes = std::max(dense_input_bytes, model.output_bytes);
  const int64_t by_message = (limits.max_message_bytes - kEnvelopeBytes) / wire_bytes;
  if (by_message == 0) {
    return TooSmall("max_message_bytes", limits.max_message_bytes, model,
                    wire_bytes + kEnvelopeBytes, "one token");
  }
  const int64_t staged_bytes = model.input_bytes + model.output_bytes;
  const int64_t by_staging = (limits.staging_bytes - kStagingAlignment) / staged_bytes;
  if (by_staging == 0) {
    return TooSmall("staging_bytes", limits.staging_bytes, model, staged_bytes + kStagingAlignment,
                    "one token");
  }
  // Clients cut at multiples of this, and whole chunks waste no work.
  const int64_t tokens = std::min(by_message, by_staging);
  return tokens < kChunkTokens ? tokens : tokens / kChunkTokens * kChunkTokens;
}

}  // namespace

absl::StatusOr<Capacity> PlanCapacity(const Config& config) {
  const Limits& limits = config.limits;
  Capacity capacity;
  int64_t spare_bytes = 0;
  for (const Model& model : config.models) {
    const absl::StatusOr<ModelPlan> plan = PlanModel(config, model);
    if (!plan.ok()) return plan.status();
    const absl::StatusOr<int64_t> tokens = LongestAppend(limits, model);
    if (!tokens.ok()) return tokens.status();
    capacity.plans.push_back(*plan);
    capacity.append_tokens.push_back(*tokens);
    spare_bytes += plan->spare_slots * plan->slot_bytes;
  }

  for (size_t index = 0; index < config.models.size(); ++index) {
    const int64_t slot_bytes = capacity.plans[index].slot_bytes;
    const int64_t sessions = (limits.state_pool_bytes - spare_bytes) / slot_bytes;
    if (sessions <= 0) {
      return TooSmall("state_pool_bytes", limits.state_pool_bytes, config.models[index],
                      spare_bytes + slot_bytes, "one session and every model's prefill_slots");
    }
    capacity.sessions.push_back(std::min(sessions, limits.max_sessions));
  }
  return capacity;
}

void FitToBackend(const Limits& limits, const Backend& backend, Capacity& capacity) {
  for (int index = 0; index < std::ssize(capacity.plans); ++index) {
    const std::optional<int64_t> shortest = backend.ShortestUnsliced(index);
    if (!shortest) continue;
    ModelPlan& plan = capacity.plans[index];
    plan.shortest_unsliced = *shortest;
    const int64_t batch_tokens = limits.max_batch_bytes / (plan.input_bytes + plan.output_bytes);
    const int64_t longest = std::max(batch_tokens, *shortest - 1) / kChunkTokens * kChunkTokens;
    capacity.append_tokens[index] = std::min(capacity.append_tokens[index], longest);
  }
}

BackendOptions MakeBackendOptions(const Config& config) {
  const Limits& limits = config.limits;
  BackendOptions options{.pool_bytes = limits.state_pool_bytes,
                         .staging_bytes = RoundUp(limits.staging_bytes, kStagingAlignment) +
                                          RoundUp(limits.transfer_bytes, kStagingAlignment),
                         .lanes = static_cast<int>(limits.lanes),
                         .max_batch_runs = static_cast<int>(limits.max_batch_sessions),
                         .max_batch_bytes = limits.max_batch_bytes};
  for (const Model& model : config.models) options.programs.emplace_back(model.op);
  return options;
}

}  // namespace rondo
