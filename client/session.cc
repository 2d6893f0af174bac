#include "client/session.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/reason.h"

namespace rondo::client {
namespace {

size_t Fingerprint(std::span<const TensorView> inputs) {
  size_t sum = 0;  // The order of the tensors does not matter.
  for (const TensorView& input : inputs) {
    const std::string_view data(reinterpret_cast<const char*>(input.data.data()),
                                input.data.size());
    sum += absl::HashOf(input.name, input.dtype, input.shape, data);
  }
  return sum;
}

bool StartsEpoch(const SessionAppend& append) { return append.open || append.rewind > 0; }

int64_t PositionAfter(const SessionAppend& append) {
  return append.position - std::max<int64_t>(append.rewind, 0) + CountTokens(append.inputs);
}

// The token counts of the messages that carry an input. There is at least one.
absl::StatusOr<std::vector<int64_t>> PlanMessages(int64_t tokens, std::span<const int64_t> split,
                                                  int64_t longest) {
  if (longest < 1 || std::ranges::any_of(split, [](int64_t length) { return length < 1; })) {
    return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
                   "the lengths of a split, and the model's max_append_tokens, must be positive");
  }
  std::vector<int64_t> messages;
  while (tokens > 0) {
    int64_t piece = split.empty() ? tokens : std::min(tokens, split.front());
    if (split.size() > 1) split = split.subspan(1);
    tokens -= piece;
    for (; piece > 0; piece -= longest) messages.push_back(std::min(piece, longest));
  }
  if (messages.empty()) messages.push_back(0);
  return messages;
}

std::vector<Tensor> EmptyOutputs(const ModelInfo& model) {
  std::vector<Tensor> outputs;
  for (const TensorInfo& info : model.outputs) {
    Tensor& output = outputs.emplace_back(Tensor{info.name, info.dtype, info.shape});
    output.shape.insert(output.shape.begin(), 0);
  }
  return outputs;
}

void Extend(Progress& progress, int64_t tokens, std::vector<Tensor> more) {
  progress.tokens += tokens;
  for (Tensor& output : progress.outputs) {
    output.shape.front() = progress.tokens;
    const auto part = std::ranges::find(more, output.name, &Tensor::name);
    if (part != more.end()) output.data = std::move(output.data) + std::move(part->data);
  }
}

}  // namespace

std::vector<AppendResult> AppendAll(const Client& client, std::span<const Step> steps) {
  std::vector<SessionAppend> appends;
  appends.reserve(steps.size());
  for (const Step& step : steps) appends.push_back(step.session->Prepare(step));
  std::vector<AppendResult> results = client.Append(appends);
  for (size_t i = 0; i < steps.size(); ++i) steps[i].session->Settle(appends[i], results[i]);
  return results;
}

Session::Session(Client client, ModelInfo model, std::string id, SessionInfo at)
    : client_(std::move(client)),
      model_(std::move(model)),
      id_(std::move(id)),
      epoch_(at.epoch),
      confirmed_{.position = at.position},
      next_(confirmed_) {}

absl::StatusOr<Session> Session::Resume(Client client, ModelInfo model, std::string id) {
  ABSL_ASSIGN_OR_RETURN(const SessionInfo at, client.GetSession(model.name, id));
  return Session(std::move(client), std::move(model), std::move(id), at);
}

absl::StatusOr<Session> Session::Import(Client client, ModelInfo model, std::string id,
                                        const TensorView& state, int64_t position) {
  ABSL_ASSIGN_OR_RETURN(const SessionInfo at,
                        client.ImportSession(model.name, id, state, position));
  return Session(std::move(client), std::move(model), std::move(id), at);
}

Progress Session::Append(std::span<const TensorView> inputs, const AppendOptions& options) {
  Progress progress{.outputs = EmptyOutputs(model_)};
  progress.status = [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckInputs(model_, inputs));
    ABSL_ASSIGN_OR_RETURN(
        const std::vector<int64_t> messages,
        PlanMessages(CountTokens(inputs), options.split, model_.max_append_tokens));
    if (options.draft && messages.size() > 1) {
      return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
                     absl::StrCat("a draft is one message of at most max_draft_tokens (",
                                  model_.max_draft_tokens, "), but these ", CountTokens(inputs),
                                  " tokens would be cut into ", messages.size()));
    }
    for (const int64_t tokens : messages) {
      if (options.should_stop && options.should_stop()) {
        return Failure(absl::StatusCode::kCancelled, Reason::kCancelled, "stopped on request");
      }
      const Step step{.session = this,
                      .inputs = SliceTokens(inputs, progress.tokens, tokens),
                      .draft = options.draft,
                      .rewind = progress.tokens == 0 ? options.rewind : 0};
      AppendResult result = std::move(AppendAll(client_, {&step, 1}).front());
      ABSL_RETURN_IF_ERROR(result.status);
      Extend(progress, tokens, std::move(result.outputs));
    }
    return absl::OkStatus();
  }();
  return progress;
}

// An append rather than the Rewind call, because its result gives the new epoch even if the first
// reply was lost and is no longer saved. With no outputs, nothing else was lost.
absl::Status Session::Rewind(int64_t tokens) {
  const absl::Status status = Append({}, {.rewind = tokens}).status;
  return ReasonOf(status) == Reason::kReplyLost ? absl::OkStatus() : status;
}

absl::StatusOr<Snapshot> Session::Export() const { return client_.ExportSession(model_.name, id_); }

absl::Status Session::Close() const {
  return epoch_ == 0 ? absl::OkStatus() : client_.CloseSession(model_.name, id_, epoch_);
}

SessionAppend Session::Prepare(const Step& step) {
  const size_t content =
      absl::HashOf(next_.appends, Fingerprint(step.inputs), step.draft, step.rewind);
  SessionAppend append{
      .model = model_.name,
      .session = id_,
      .open = epoch_ == 0,
      // With the old epoch, a step behind a rewind might run although the rewind was refused.
      .epoch = next_.epoch_unknown ? 0 : epoch_,
      .position = next_.position,
      // The same tokens in the same place get the same id, and no others do.
      .request_id =
          absl::StrCat(request_prefix_, "-", absl::Hex(next_.position), "-", absl::Hex(content)),
      .inputs = step.inputs,
      .draft = step.draft,
      .rewind = step.rewind};
  next_ = {.position = PositionAfter(append),
           .appends = next_.appends + 1,
           .epoch_unknown = next_.epoch_unknown || StartsEpoch(append)};
  ++unsettled_;
  return append;
}

void Session::Settle(const SessionAppend& append, const AppendResult& result) {
  if (result.status.ok() || ReasonOf(result.status) == Reason::kReplyLost) {
    if (StartsEpoch(append)) epoch_ = result.epoch;
    confirmed_ = {.position = PositionAfter(append), .appends = confirmed_.appends + 1};
  }
  if (--unsettled_ == 0) next_ = confirmed_;
}

}  // namespace rondo::client
