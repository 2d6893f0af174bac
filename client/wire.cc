#include "client/wire.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/reason.h"

namespace rondo::client {
namespace {

// The library's enums have the wire's values.
static_assert(static_cast<int>(Readout::kHidden) == v1::Readout_MAX);
static_assert(static_cast<int>(Tier::kDisk) == v1::Tier_MAX);
static_assert(static_cast<int>(Finish::kContextFull) == v1::FinishReason_MAX);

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
                       .data = std::string(output.data())});
  }
  return outputs;
}

AppendResult TakeResult(v1::AppendResult& wire) {
  AppendResult result{.epoch = wire.epoch(),
                      .position = static_cast<int64_t>(wire.position()),
                      .replayed = wire.replayed(),
                      .cached_tokens = static_cast<int64_t>(wire.cached_tokens())};
  if (wire.has_error()) {
    const v1::Error& error = wire.error();
    const auto code = static_cast<absl::StatusCode>(error.code());
    result.status = Failure(code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code,
                            static_cast<Reason>(error.reason()), error.message(),
                            result.epoch != 0 ? std::optional(result.position) : std::nullopt);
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
                  .live_sessions = static_cast<int64_t>(wire.live_sessions()),
                  .fingerprint = wire.fingerprint(),
                  .same_bits = wire.same_bits(),
                  .vocabulary_size = static_cast<int64_t>(wire.vocabulary_size()),
                  .stop_token_ids = {wire.stop_token_ids().begin(), wire.stop_token_ids().end()},
                  .max_generate_tokens = static_cast<int64_t>(wire.max_generate_tokens()),
                  .default_sampling = client::FromWire(wire.default_sampling()),
                  .has_tokenizer = wire.has_tokenizer(),
                  .prefix_cache = wire.prefix_cache(),
                  .speculation = wire.speculation(),
                  .max_context_tokens = static_cast<int64_t>(wire.max_context_tokens()),
                  .state_bytes_per_token = static_cast<int64_t>(wire.state_bytes_per_token()),
                  .token_capacity = static_cast<int64_t>(wire.token_capacity())};
  for (const v1::TensorInfo& input : wire.inputs()) {
    if (model.is_language_model()) break;
    ABSL_ASSIGN_OR_RETURN(model.inputs.emplace_back(), FromWire(input));
  }
  for (const v1::TensorInfo& output : wire.outputs()) {
    ABSL_ASSIGN_OR_RETURN(model.outputs.emplace_back(), FromWire(output));
  }
  for (const v1::TensorInfo& state : wire.state()) {
    ABSL_ASSIGN_OR_RETURN(model.state.emplace_back(), FromWire(state));
  }
  return model;
}

void AddInput(v1::SessionAppend& wire, const std::string& name, v1::DataType dtype,
              std::span<const int64_t> shape, std::span<const std::byte> data) {
  v1::Tensor& tensor = *wire.add_inputs();
  tensor.set_name(name);
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
  tensor.set_data(std::string_view(reinterpret_cast<const char*>(data.data()), data.size()));
}

void NameRows(const SharedRows& rows, v1::AppendRequest& request) {
  const auto name = [&](const SharedTensor& tensor, v1::SharedTensor& wire) {
    wire.set_name(tensor.name);
    wire.set_region(rows.batch->region);
    wire.set_offset(tensor.offset + rows.first * tensor.row_bytes);
  };
  for (const SharedTensor& input : rows.batch->inputs) name(input, *request.add_shared_inputs());
  name(rows.batch->output, *request.mutable_shared_output());
}

}  // namespace

size_t CountAdjacent(std::span<const SessionAppend> appends) {
  const SharedRows* last = nullptr;
  for (size_t i = 0; i < appends.size(); ++i) {
    const SharedRows& rows = appends[i].shared;
    if (rows.count == 0) continue;
    if (last != nullptr && (rows.batch != last->batch || rows.first != last->first + last->count)) {
      return i;
    }
    last = &rows;
  }
  return appends.size();
}

absl::Status CheckShared(std::span<const SessionAppend> appends) {
  const auto fits = [](const SessionAppend& append) {
    const auto& [batch, first, count] = append.shared;
    return count == 0 || (batch != nullptr && first >= 0 && count > 0 &&
                          std::in_range<uint32_t>(count) && count <= batch->max_tokens - first);
  };
  if (std::ranges::all_of(appends, fits) && CountAdjacent(appends) == appends.size()) {
    return absl::OkStatus();
  }
  return Failure(
      absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
      "a message's shared tokens must be adjacent rows of one batch, within its max_tokens");
}

v1::AppendRequest ToWire(std::span<const SessionAppend> appends) {
  v1::AppendRequest request;
  for (const SessionAppend& append : appends) {
    v1::SessionAppend& wire = *request.add_appends();
    wire = Expecting<v1::SessionAppend>(append);
    wire.set_open(append.open);
    wire.set_draft(append.draft);
    wire.set_rewind(append.rewind);
    wire.set_readout(static_cast<v1::Readout>(append.readout));
    wire.set_shared_tokens(append.shared.count);
    if (append.shared.count > 0 && !request.has_shared_output()) NameRows(append.shared, request);
    for (const TensorView& input : append.inputs) {
      AddInput(wire, input.name, ToWire(input.dtype), input.shape, input.data);
    }
    if (const int64_t count = std::ssize(append.token_ids); count > 0) {
      AddInput(wire, "token_ids", v1::DATA_TYPE_INT32, {&count, 1},
               std::as_bytes(append.token_ids));
    }
  }
  return request;
}

v1::RewindRequest ToWire(const SessionRewind& rewind) {
  auto request = Expecting<v1::RewindRequest>(rewind);
  request.set_tokens(rewind.tokens);
  return request;
}

v1::ForkSessionRequest ToWire(const SessionFork& fork) {
  auto request = Expecting<v1::ForkSessionRequest>(fork);
  request.set_child(fork.child);
  return request;
}

v1::RegisterRegionRequest ToWire(const Region& region) {
  v1::RegisterRegionRequest request;
  request.set_name(region.name);
  if (!region.system_key.empty()) request.set_system_key(region.system_key);
  if (!region.cuda_handle.empty()) request.set_cuda_handle(region.cuda_handle);
  request.set_offset(region.offset);
  request.set_bytes(region.bytes);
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
          .rewindable_tokens = static_cast<int64_t>(session.rewindable_tokens()),
          .model = session.model(),
          .id = session.id(),
          .tier = static_cast<Tier>(session.tier()),
          .saved_position = session.has_saved_position()
                                ? std::optional<int64_t>(session.saved_position())
                                : std::nullopt,
          .kept = session.kept(),
          .generating = session.generating(),
          .rolled_back = session.rolled_back()};
}

absl::StatusOr<ServerInfo> FromWire(const v1::ListModelsResponse& response) {
  ServerInfo server{
      .version = response.version(),
      .device = response.device(),
      .max_message_bytes = static_cast<int64_t>(response.max_message_bytes()),
      .max_appends_per_message = static_cast<int64_t>(response.max_appends_per_message()),
      .identity = response.identity(),
      .durable = response.durable()};
  for (const v1::ModelInfo& model : response.models()) {
    ABSL_ASSIGN_OR_RETURN(server.models.emplace_back(), FromWire(model));
    server.models.back().on_cpu = server.device.starts_with("cpu");
  }
  return server;
}

}  // namespace rondo::client
