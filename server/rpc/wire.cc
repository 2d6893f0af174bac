#include "server/rpc/wire.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <string_view>

#include "kernels/segment.h"
#include "server/rpc/generate_settings.h"

namespace rondo {
namespace {

v1::TensorInfo DescribeTensor(std::string_view name, v1::DataType dtype, const Shape& shape) {
  v1::TensorInfo info;
  info.set_name(name);
  info.set_dtype(dtype);
  info.mutable_shape()->Assign(shape.begin(), shape.end());
  return info;
}

// One row of it.
v1::TensorInfo DescribeOutput(const Model& model, Readout readout) {
  if (readout == Readout::kLastLogits) {
    return DescribeTensor("logits", v1::DATA_TYPE_FP32, {model.vocabulary_size});
  }
  if (readout == Readout::kLogProbabilities) {
    return DescribeTensor("log_probabilities", v1::DATA_TYPE_FP32, {});
  }
  return DescribeTensor(model.kind == ModelKind::kLanguageModel ? "hidden" : "output",
                        ToWire(model.dtype), model.output_shape);
}

v1::ModelInfo DescribeModel(const Model& model, const Limits& limits) {
  v1::ModelInfo info;
  info.set_name(model.name);
  info.set_kind(NameOf(model.kind));
  info.set_family(NameOf(model.family));
  info.set_fingerprint(model.fingerprint);
  const Network* network = NetworkOf(model.program);
  info.set_same_bits(network == nullptr || network->same_bits);
  for (const InputTensor& input : model.inputs) {
    v1::TensorInfo& tensor = *info.add_inputs();
    tensor = DescribeTensor(input.name, InputTypeOf(model), input.shape);
    if (input.min > std::numeric_limits<float>::lowest()) tensor.set_min(input.min);
    if (input.max < std::numeric_limits<float>::max()) tensor.set_max(input.max);
  }
  if (model.kind == ModelKind::kLanguageModel) {
    *info.add_outputs() = DescribeOutput(model, Readout::kLastLogits);
    *info.add_outputs() = DescribeOutput(model, Readout::kLogProbabilities);
    info.set_vocabulary_size(model.vocabulary_size);
    info.mutable_stop_token_ids()->Assign(model.stop_ids.begin(), model.stop_ids.end());
    info.set_max_generate_tokens(limits.max_generate_tokens);
    *info.mutable_default_sampling() = DescribeSampling(model.default_sampling);
    info.set_has_tokenizer(model.tokens != nullptr);
    info.set_prefix_cache(model.prefix_cache);
    info.set_speculation(model.speculation);
  }
  *info.add_outputs() = DescribeOutput(model, Readout::kOutput);
  for (const StateTensor& tensor : StateLayout(model.program).Tensors()) {
    *info.add_state() = DescribeTensor(tensor.name, v1::DATA_TYPE_FP32, tensor.shape);
  }
  return info;
}

}  // namespace

v1::DataType ToWire(DType dtype) {
  constexpr v1::DataType kTypes[] = {v1::DATA_TYPE_BF16, v1::DATA_TYPE_FP16, v1::DATA_TYPE_FP32};
  return kTypes[static_cast<int>(dtype)];
}

v1::Reason ToWire(Reason reason) {
  // The two lists are in the same order, but the wire's starts with REASON_UNSPECIFIED.
  static_assert(v1::Reason_MAX == kNumReasons);
  return static_cast<v1::Reason>(static_cast<int>(reason) + 1);
}

v1::FinishReason ToWire(FinishReason finish) {
  constexpr v1::FinishReason kReasons[] = {v1::FINISH_REASON_UNSPECIFIED, v1::FINISH_REASON_STOP,
                                           v1::FINISH_REASON_LENGTH,
                                           v1::FINISH_REASON_CONTEXT_FULL};
  return kReasons[static_cast<int>(finish)];
}

grpc::StatusCode CodeOf(Reason reason) {
  return static_cast<grpc::StatusCode>(kReasonInfo[static_cast<int>(reason)].code);
}

Readout FromWire(v1::Readout readout) {
  constexpr Readout kReadouts[] = {Readout::kNone, Readout::kLastLogits, Readout::kLogProbabilities,
                                   Readout::kOutput};
  static_assert(std::size(kReadouts) == v1::Readout_ARRAYSIZE);
  return kReadouts[readout];
}

v1::DataType InputTypeOf(const Model& model) {
  return model.kind == ModelKind::kLanguageModel ? v1::DATA_TYPE_INT32 : ToWire(model.dtype);
}

void WriteError(const Refusal& refusal, v1::Error& error) {
  error.set_code(CodeOf(refusal.reason));
  error.set_reason(ToWire(refusal.reason));
  error.set_message(refusal.message);
}

void WriteOutput(const Model& model, Readout readout, const absl::Cord& data, v1::Tensor& tensor) {
  const v1::TensorInfo row = DescribeOutput(model, readout);
  tensor.set_name(row.name());
  tensor.set_dtype(row.dtype());
  tensor.add_shape(static_cast<int64_t>(data.size()) / OutputSizeOf(model.program, readout).For(1));
  tensor.mutable_shape()->MergeFrom(row.shape());
  tensor.set_data(data);
}

v1::Session DescribeSession(const Config& config, const SessionKey& key, const Answer& answer) {
  v1::Session session;
  session.set_model(config.models[key.model].name);
  session.set_id(key.id);
  session.set_epoch(static_cast<uint64_t>(answer.epoch));
  session.set_position(static_cast<uint64_t>(answer.position));
  session.set_queued_tokens(answer.queued_tokens);
  session.set_rewindable_tokens(answer.rewindable_tokens);
  constexpr v1::Tier kTiers[kNumTiers] = {v1::TIER_DEVICE, v1::TIER_HOST, v1::TIER_DISK};
  session.set_tier(kTiers[static_cast<int>(answer.tier)]);
  if (answer.saved_position)
    session.set_saved_position(static_cast<uint64_t>(*answer.saved_position));
  session.set_kept(answer.kept);
  session.set_generating(answer.generating);
  session.set_rolled_back(answer.rolled_back);
  return session;
}

void WriteTopTokens(std::span<const SampledToken> top, v1::TopTokens& message) {
  for (const auto& [id, log_probability] : top) {
    if (id == kNoToken) break;  // The vocabulary has fewer.
    message.add_token_ids(id);
    message.add_log_probabilities(log_probability);
  }
}

v1::Generation DescribeGeneration(const Generation& generation) {
  v1::Generation message;
  message.set_request_id(generation.request_id);
  message.set_start_position(static_cast<uint64_t>(generation.start));
  AddTokens(generation.tokens, generation.top, message);
  message.set_stop_string(generation.stop_string);
  message.set_finish_reason(ToWire(generation.finish));
  return message;
}

v1::ListModelsResponse DescribeServer(const Config& config, const Capacity& capacity,
                                      const std::string& device) {
  v1::ListModelsResponse response;
  for (size_t index = 0; index < config.models.size(); ++index) {
    v1::ModelInfo& info = *response.add_models();
    info = DescribeModel(config.models[index], config.limits);
    info.set_max_append_tokens(capacity.append_tokens[index]);
    if (HasDrafts(config.models[index].program)) {
      info.set_max_draft_tokens(std::min<int64_t>(kMaxDecodeTokens, capacity.append_tokens[index]));
    }
    info.set_session_capacity(capacity.sessions[index]);
    if (const ModelPlan& plan = capacity.plans[index]; plan.has_context_limit()) {
      info.set_max_context_tokens(plan.max_context_tokens);
      info.set_state_bytes_per_token(plan.page_bytes / kPageTokens);
      info.set_token_capacity(capacity.tokens[index]);
    }
  }
  response.set_version(RONDO_VERSION);
  response.set_device(device);
  response.set_durable(config.platform.state_dir);
  response.set_max_message_bytes(config.limits.max_message_bytes);
  response.set_max_appends_per_message(config.limits.max_appends_per_message);
  return response;
}

}  // namespace rondo
