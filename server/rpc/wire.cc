#include "server/rpc/wire.h"

#include <algorithm>
#include <limits>
#include <string_view>

#include "kernels/segment.h"

namespace rondo {
namespace {

v1::TensorInfo DescribeTensor(std::string_view name, DType dtype, const Shape& shape) {
  v1::TensorInfo info;
  info.set_name(name);
  info.set_dtype(ToWire(dtype));
  info.mutable_shape()->Assign(shape.begin(), shape.end());
  return info;
}

v1::ModelInfo DescribeModel(const Model& model) {
  const OperatorSpec& spec = model.op.spec;
  v1::ModelInfo info;
  info.set_name(model.name);
  info.set_kind("operator");
  info.set_family(NameOf(spec.family));
  for (const InputTensor& input : model.inputs) {
    v1::TensorInfo& tensor = *info.add_inputs();
    tensor = DescribeTensor(input.name, spec.dtype, input.shape);
    if (input.min > std::numeric_limits<float>::lowest()) tensor.set_min(input.min);
    if (input.max < std::numeric_limits<float>::max()) tensor.set_max(input.max);
  }
  *info.add_outputs() = DescribeTensor("output", spec.dtype, model.output_shape);
  *info.add_state() = DescribeTensor("state", DType::kFp32, StateShape(spec));
  return info;
}

}  // namespace

v1::DataType ToWire(DType dtype) {
  constexpr v1::DataType kTypes[] = {v1::DATA_TYPE_BF16, v1::DATA_TYPE_FP16, v1::DATA_TYPE_FP32};
  return kTypes[static_cast<int>(dtype)];
}

v1::Reason ToWire(Reason reason) {
  // The two lists are in the same order, but the wire's starts with REASON_UNSPECIFIED.
  static_assert(v1::Reason_MAX >= kNumReasons);
  return static_cast<v1::Reason>(static_cast<int>(reason) + 1);
}

grpc::StatusCode CodeOf(Reason reason) {
  switch (reason) {
    case Reason::kBadRequest:
    case Reason::kBadTensor:
    case Reason::kBadValue:
    case Reason::kTooLarge:
      return grpc::StatusCode::INVALID_ARGUMENT;
    case Reason::kUnknownModel:
    case Reason::kUnknownSession:
    case Reason::kSessionClosed:
    case Reason::kSessionExpired:
      return grpc::StatusCode::NOT_FOUND;
    case Reason::kSessionExists:
    case Reason::kReplyLost:
      return grpc::StatusCode::ALREADY_EXISTS;
    case Reason::kWrongPosition:
    case Reason::kWrongEpoch:
    case Reason::kBeyondDraft:
      return grpc::StatusCode::FAILED_PRECONDITION;
    case Reason::kEarlierAppendFailed:
      return grpc::StatusCode::ABORTED;
    case Reason::kPoolFull:
    case Reason::kOverloaded:
      return grpc::StatusCode::RESOURCE_EXHAUSTED;
    case Reason::kCancelled:
      return grpc::StatusCode::CANCELLED;
    case Reason::kDeadlineExceeded:
      return grpc::StatusCode::DEADLINE_EXCEEDED;
    case Reason::kShuttingDown:
      return grpc::StatusCode::UNAVAILABLE;
    default:
      break;
  }
  return grpc::StatusCode::INTERNAL;
}

v1::Session DescribeSession(const Config& config, const SessionKey& key, const Answer& answer) {
  v1::Session session;
  session.set_model(config.models[key.model].name);
  session.set_id(key.id);
  session.set_epoch(static_cast<uint64_t>(answer.epoch));
  session.set_position(static_cast<uint64_t>(answer.position));
  session.set_queued_tokens(answer.queued_tokens);
  session.set_rewindable_tokens(answer.rewindable_tokens);
  return session;
}

v1::ListModelsResponse DescribeServer(const Config& config, const Capacity& capacity,
                                      const std::string& device) {
  v1::ListModelsResponse response;
  for (size_t index = 0; index < config.models.size(); ++index) {
    v1::ModelInfo& info = *response.add_models();
    info = DescribeModel(config.models[index]);
    info.set_max_append_tokens(capacity.append_tokens[index]);
    if (config.models[index].op.spec.drafts) {
      info.set_max_draft_tokens(std::min<int64_t>(kMaxDecodeTokens, capacity.append_tokens[index]));
    }
    info.set_session_capacity(capacity.sessions[index]);
  }
  response.set_version(RONDO_VERSION);
  response.set_device(device);
  response.set_max_message_bytes(config.limits.max_message_bytes);
  response.set_max_appends_per_message(config.limits.max_appends_per_message);
  return response;
}

}  // namespace rondo
