#include "server/config/capacity.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "kernels/page.h"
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

// How many of a model's slots fit in its part of a fraction of the pool.
int64_t SlotsIn(const Config& config, int64_t divisor, int64_t slot_bytes) {
  return config.limits.state_pool_bytes / divisor / std::ssize(config.models) / slot_bytes;
}

int64_t PrefillSlots(const Config& config, int64_t slot_bytes) {
  if (config.limits.prefill_slots > 0) return config.limits.prefill_slots;
  // Enough to fill a batch with short prefills.
  return std::clamp<int64_t>(SlotsIn(config, 16, slot_bytes), 1, 64);
}

int64_t RestoreSlots(const Config& config, int64_t slot_bytes) {
  if (config.limits.host_tier_bytes == 0 && !config.platform.state_dir) return 0;
  // Enough to keep the bus busy both ways.
  const int64_t wanted = std::clamp<int64_t>(384 * kMiB / slot_bytes, 4, 128);
  return std::clamp<int64_t>(SlotsIn(config, 4, slot_bytes), kMinRestoreSlots, wanted);
}

// The output that an append may ask for on top of any for each token.
int64_t LogitsBytes(const Model& model) {
  return OutputSizeOf(model.program, Readout::kLastLogits).per_append;
}

// Whole chunks, as many as the config asks for, or else `preferred`, and as a batch can hold.
int64_t SliceTokens(const Limits& limits, const Model& model, int64_t preferred) {
  int64_t tokens = limits.prefill_slice_tokens > 0 ? limits.prefill_slice_tokens : preferred;
  tokens = std::min(tokens, (limits.max_batch_bytes - LogitsBytes(model)) /
                                (model.input_bytes + model.output_bytes));
  if (model.kind != ModelKind::kOperator) tokens = std::min(tokens, limits.max_batch_tokens);
  return tokens / kChunkTokens * kChunkTokens;
}

void PlanSlices(const Config& config, const Model& model, ModelPlan& plan) {
  const Limits& limits = config.limits;
  int64_t preferred = 1024;
  // A GPU runs an operator's slice so quickly that a short one would mostly measure its launch.
  if (config.platform.gpu && !plan.network) preferred = 4096;
  if (!config.platform.gpu && plan.network) {
    // A few cores do about this many multiplications in a quarter of a second, which is then the
    // longest that a decode waits for a slice.
    constexpr int64_t kCpuSliceProducts = int64_t{8} << 30;
    int64_t weights = 0;
    for (const Matrix* matrix : MatricesOf(*NetworkOf(model.program))) {
      weights += matrix->rows() * matrix->columns;
    }
    preferred = std::clamp<int64_t>(kCpuSliceProducts / weights, kChunkTokens, preferred);
  }
  plan.slice_tokens = SliceTokens(limits, model, preferred);
  if (!plan.network) return;
  if (config.platform.gpu)
    plan.lone_slice_tokens = SliceTokens(limits, model, limits.max_batch_tokens);
  // A decode must fit beside it.
  plan.slice_tokens = std::min(plan.slice_tokens, (limits.max_batch_tokens - kMaxDecodeTokens) /
                                                      kChunkTokens * kChunkTokens);
}

absl::StatusOr<ModelPlan> PlanModel(const Config& config, const Model& model) {
  const Limits& limits = config.limits;
  const int64_t chunk_bytes = StagedBytes(model, kChunkTokens);
  if (limits.max_batch_bytes < chunk_bytes) {
    return TooSmall("max_batch_bytes", limits.max_batch_bytes, model, chunk_bytes,
                    "one chunk of a prefill");
  }
  ModelPlan plan = ModelPlan::Of(model.program);
  // The least that an export needs: the slot and the tail, and then one page at a time.
  const int64_t transfer_bytes =
      plan.page_bytes == 0
          ? plan.state_bytes
          : RoundUp(plan.state_bytes, kStagingAlignment) + (kMaxTailPages + 1) * plan.page_bytes;
  if (limits.transfer_bytes < transfer_bytes) {
    return TooSmall("transfer_bytes", limits.transfer_bytes, model, transfer_bytes, "one state");
  }
  PlanSlices(config, model, plan);
  plan.prefix_cache = model.prefix_cache;
  plan.special_ids = model.special_ids;
  plan.speculation = model.speculation;
  if (config.platform.gpu) plan.weight_parity_tokens = 256;
  plan.prefill_slots = PrefillSlots(config, plan.slot_bytes);
  plan.restore_slots = RestoreSlots(config, plan.slot_bytes);
  return plan;
}

absl::StatusOr<int64_t> LongestAppend(const Limits& limits, const Model& model) {
  constexpr int64_t kEnvelopeBytes = 1024;  // The longest names and ids, and the tensors' shapes.
  int64_t dense_input_bytes = 0;
  for (const InputTensor& input : model.inputs) {
    dense_input_bytes += NumElements(input.shape) * SizeOf(model.dtype);
  }
  const int64_t wire_bytes = std::max(dense_input_bytes, model.output_bytes);
  const int64_t least_message = std::max(wire_bytes, LogitsBytes(model)) + kEnvelopeBytes;
  if (limits.max_message_bytes < least_message) {
    return TooSmall("max_message_bytes", limits.max_message_bytes, model, least_message,
                    "one token");
  }
  constexpr int64_t kPadding = 2 * kStagingAlignment;  // After the input, and after the output.
  if (limits.staging_bytes < StagedBytes(model, 1) + kPadding) {
    return TooSmall("staging_bytes", limits.staging_bytes, model, StagedBytes(model, 1) + kPadding,
                    "one token");
  }
  const int64_t by_message = (limits.max_message_bytes - kEnvelopeBytes) / wire_bytes;
  const int64_t by_staging = (limits.staging_bytes - kPadding - LogitsBytes(model)) /
                             (model.input_bytes + model.output_bytes);
  // Clients cut at multiples of this, and whole chunks waste no work.
  const int64_t tokens = std::min(by_message, by_staging);
  return tokens < kChunkTokens ? tokens : tokens / kChunkTokens * kChunkTokens;
}

}  // namespace

int64_t StagedBytes(const Model& model, int64_t tokens) {
  return tokens * (model.input_bytes + model.output_bytes) + LogitsBytes(model);
}

int64_t DefaultCpuPoolBytes(const Config& config) {
  constexpr int64_t kSlotsEach = 1 + kMinRestoreSlots + 2;  // A prefill's, and two sessions.
  int64_t slot_bytes = 0;
  int64_t page_bytes = 0;
  for (const Model& model : config.models) {
    const ModelPlan plan = ModelPlan::Of(model.program);
    slot_bytes += kSlotsEach * plan.slot_bytes;
    if (plan.page_bytes == 0) continue;
    page_bytes += std::min(plan.BytesToRestore(PagesFor(plan.max_context_tokens)), 4 * kGiB);
  }
  return std::max(slot_bytes, kGiB) + page_bytes;
}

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
    spare_bytes += plan->spare_slots() * plan->slot_bytes;
  }

  for (size_t index = 0; index < config.models.size(); ++index) {
    ModelPlan& plan = capacity.plans[index];
    const int64_t least = spare_bytes + plan.slot_bytes + plan.BytesToRestore(1);
    if (limits.state_pool_bytes < least) {
      return TooSmall("state_pool_bytes", limits.state_pool_bytes, config.models[index], least,
                      "one session and every model's spare slots");
    }
    const int64_t bytes = limits.state_pool_bytes - spare_bytes;
    capacity.sessions.push_back(
        std::min(bytes / (plan.slot_bytes + plan.page_bytes), limits.max_sessions));
    int64_t& tokens = capacity.tokens.emplace_back();
    if (plan.page_bytes == 0) continue;
    tokens = (bytes - plan.slot_bytes) / plan.page_bytes * kPageTokens;
    const int64_t room = tokens - int64_t{kMaxTailPages} * kPageTokens;  // For one session.
    if (plan.max_context_tokens <= room) continue;
    if (config.fixed_contexts.contains(config.models[index].name)) {
      return TooSmall(
          "state_pool_bytes", limits.state_pool_bytes, config.models[index],
          spare_bytes + plan.slot_bytes + plan.BytesToRestore(PagesFor(plan.max_context_tokens)),
          "one session of its max_context_tokens");
    }
    plan.max_context_tokens = room;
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
                         .device_staging_bytes = config.shared_memory ? limits.staging_bytes : 0,
                         .lanes = static_cast<int>(limits.lanes),
                         .max_batch_runs = static_cast<int>(limits.max_batch_sessions),
                         .max_batch_bytes = limits.max_batch_bytes,
                         .max_batch_tokens = static_cast<int>(limits.max_batch_tokens)};
  for (const Model& model : config.models) options.programs.push_back(model.program);
  return options;
}

}  // namespace rondo
