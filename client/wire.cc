#include "client/wire.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/reason.h"

namespace rondo::client {
namespace {

v1::DataType ToWire(DType dtype) {
  if (dtype == DType::kBf16) return v1::DATA_TYPE_BF16;
  return dtype == DType::kFp16 ? v1::DATA_TYPE_FP16 : v1::DATA_TYPE_FP32;
}

absl::StatusOr<DType> FromWire(v1::DataType wire) {
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    if (ToWire(dtype) == wire) return dtype;
  }
  return absl::UnimplementedError(absl::StrCat("the server uses the unknown data type ", wire));
}

absl::StatusOr<std::vector<Tensor>> TakeOutputs(v1::AppendResult& wire) {
  std::vector<Tensor> outputs;
  for (v1::Tensor& output : *wire.mutable_outputs()) {
    ABSL_ASSIGN_OR_RETURN(const DType dtype, FromWire(output.dtype()));
    outputs.push_back({.name = output.name(),
                       .dtype = dtype,
                       .shape = {output.shape().begin(), output.shape().end()},
                       .data = std::move(*output.mutable_data())});
  }
  return outputs;
}

AppendResult TakeResult(v1::AppendResult& wire) {
  AppendResult result{.epoch = wire.epoch(),
                      .position = static_cast<int64_t>(wire.position()),
                      .replayed = wire.replayed()};
  if (wire.has_error()) {
    const v1::Error& error = wire.error();
    const auto code = static_cast<absl::StatusCode>(error.code());
    result.status = Failure(code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code,
                            static_cast<Reason>(error.reason()), error.message());
  } else if (auto outputs = TakeOutputs(wire); outputs.ok()) {
    result.outputs = *std::move(outputs);
  } else {
    result.status = outputs.status();
  }
  return result;
}

absl::StatusOr<TensorInfo> FromWire(const v1::TensorInfo& wire) {
  TensorInfo info{.name = wire.name(), .shape = {wire.shape().begin(), wire.shape().end()}};
  ABSL_ASSIGN_OR_RETURN(info.dtype, FromWire(wire.dtype()));
  if (wire.has_min()) info.min = wire.min();
  if (wire.has_max()) info.max = wire.max();
  return info;
}

absl::StatusOr<ModelInfo> FromWire(const v1::ModelInfo& wire) {
  ModelInfo model{.name = wire.name(),
                  .kind = wire.kind(),
                  .family = wire.family(),
                  .max_append_tokens = static_cast<int64_t>(wire.max_append_tokens()),
                  .max_draft_tokens = static_cast<int64_t>(wire.max_draft_tokens()),
                  .session_capacity = static_cast<int64_t>(wire.session_capacity()),
                  .live_sessions = static_cast<int64_t>(wire.live_sessions())};
  for (const v1::TensorInfo& input : wire.inputs()) {
    ABSL_ASSIGN_OR_RETURN(model.inputs.emplace_back(), FromWire(input));
  }
  for (const v1::TensorInfo& output : wire.outputs()) {
    ABSL_ASSIGN_OR_RETURN(model.outputs.emplace_back(), FromWire(output));
  }
  ABSL_ASSIGN_OR_RETURN(model.state, FromWire(wire.state()));
  return model;
}

}  // namespace

v1::AppendRequest ToWire(std::span<const SessionAppend> appends) {
  v1::AppendRequest request;
  for (const SessionAppend& append : appends) {
    v1::SessionAppend& wire = *request.add_appends();
    wire.set_model(append.model);
    wire.set_session(append.session);
    wire.set_open(append.open);
    wire.set_epoch(append.epoch);
    wire.set_position(append.position);
    wire.set_request_id(append.request_id);
    wire.set_draft(append.draft);
    wire.set_rewind(append.rewind);
    for (const TensorView& input : append.inputs) {
      v1::Tensor& tensor = *wire.add_inputs();
      tensor.set_name(input.name);
      tensor.set_dtype(ToWire(input.dtype));
      tensor.mutable_shape()->Add(input.shape.begin(), input.shape.end());
      tensor.set_data(input.data.data(), input.data.size());
    }
  }
  return request;
}

v1::RewindRequest ToWire(const SessionRewind& rewind) {
  v1::RewindRequest request;
  request.set_model(rewind.model);
  request.set_session(rewind.session);
  request.set_epoch(rewind.epoch);
  request.set_position(rewind.position);
  request.set_request_id(rewind.request_id);
  request.set_tokens(rewind.tokens);
  return request;
}

std::vector<AppendResult> FromWire(v1::AppendResponse response, size_t count) {
  if (std::cmp_not_equal(response.results_size(), count)) {
    return {count,
            {.status = absl::InternalError(absl::StrCat("the server gave ", response.results_size(),
                                                        " results, not ", count))}};
  }
  std::vector<AppendResult> results;
  results.reserve(count);
  for (v1::AppendResult& wire : *response.mutable_results()) results.push_back(TakeResult(wire));
  return results;
}

SessionInfo FromWire(const v1::Session& session) {
  return {.epoch = session.epoch(),
          .position = static_cast<int64_t>(session.position()),
          .queued_tokens = static_cast<int64_t>(session.queued_tokens()),
          .rewindable_tokens = static_cast<int64_t>(session.rewindable_tokens())};
}

absl::StatusOr<ServerInfo> FromWire(const v1::ListModelsResponse& response) {
  ServerInfo server{
      .version = response.version(),
      .device = response.device(),
      .max_message_bytes = static_cast<int64_t>(response.max_message_bytes()),
      .max_appends_per_message = static_cast<int64_t>(response.max_appends_per_message())};
  for (const v1::ModelInfo& model : response.models()) {
    ABSL_ASSIGN_OR_RETURN(server.models.emplace_back(), FromWire(model));
  }
  return server;
}

}  // namespace rondo::client
