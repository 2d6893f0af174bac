#include "client/session.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "client/reason.h"

namespace rondo::client {
namespace {

size_t Fingerprint(const Step& step) {
  size_t sum = 0;  // The order of the tensors does not matter.
  for (const TensorView& input : step.inputs) {
    const std::string_view data(reinterpret_cast<const char*>(input.data.data()),
                                input.data.size());
    sum += absl::HashOf(input.name, input.dtype, input.shape, data);
  }
  return absl::HashOf(sum, absl::MakeConstSpan(step.token_ids), step.draft, step.rewind,
                      step.readout);
}

bool StartsEpoch(const SessionAppend& append) { return append.open || append.rewind > 0; }

int64_t PositionAfter(const SessionAppend& append) {
  return append.position - std::max<int64_t>(append.rewind, 0) + CountTokens(append.inputs) +
         std::ssize(append.token_ids) + append.shared.count;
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

std::vector<Tensor> EmptyOutputs(const ModelInfo& model, Readout readout) {
  std::vector<Tensor> outputs;
  for (const TensorInfo& info : OutputsOf(model, readout)) {
    Tensor& output = outputs.emplace_back(Tensor{info.name, info.dtype, info.shape});
    output.shape.insert(output.shape.begin(), 0);
  }
  return outputs;
}

void Extend(Progress& progress, int64_t tokens, std::vector<Tensor> more) {
  progress.tokens += tokens;
  for (Tensor& output : progress.outputs) {
    const auto part = std::ranges::find(more, output.name, &Tensor::name);
    if (part == more.end() || part->shape.empty()) continue;
    output.shape.front() += part->shape.front();
    output.data = std::move(output.data) + std::move(part->data);
  }
}

}  // namespace

std::vector<AppendResult> AppendAll(const Client& client, std::span<const Step> steps,
                                    const SharedBatch* shared) {
  const std::vector<SessionAppend> appends = Session::PrepareAll(steps, shared);
  std::vector<AppendResult> results = client.Append(appends);
  for (size_t i = 0; i < steps.size(); ++i) steps[i].session->Settle(appends[i], results[i]);
  return results;
}

Session::Session(Client client, ModelInfo model, std::string id, const SessionInfo& at)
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
                                        const Snapshot& snapshot) {
  ABSL_ASSIGN_OR_RETURN(const SessionInfo at, client.ImportSession(model.name, id, snapshot));
  return Session(std::move(client), std::move(model), std::move(id), at);
}

Progress Session::Append(std::span<const TensorView> inputs, const AppendOptions& options) {
  if (absl::Status status = CheckInputs(model_, inputs); !status.ok()) {
    return {std::move(status), EmptyOutputs(model_, options.readout)};
  }
  return AppendPieces(CountTokens(inputs), options, [&](Step& step, int64_t first, int64_t count) {
    step.inputs = SliceTokens(inputs, first, count);
  });
}

Progress Session::AppendTokens(std::span<const int32_t> token_ids, const AppendOptions& options) {
  if (absl::Status status = CheckTokenIds(model_, token_ids); !status.ok()) {
    return {std::move(status), EmptyOutputs(model_, options.readout)};
  }
  return AppendPieces(std::ssize(token_ids), options,
                      [&](Step& step, int64_t first, int64_t count) {
                        step.token_ids = token_ids.subspan(first, count);
                      });
}

Progress Session::AppendPieces(int64_t tokens, const AppendOptions& options,
                               absl::FunctionRef<void(Step&, int64_t, int64_t)> slice) {
  Progress progress{.outputs = EmptyOutputs(model_, options.readout)};
  progress.status = [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> messages,
                          PlanMessages(tokens, options.split, model_.max_append_tokens));
    if (options.draft && messages.size() > 1) {
      return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
                     absl::StrCat("a draft is one message of at most max_draft_tokens (",
                                  model_.max_draft_tokens, "), but these ", tokens,
                                  " tokens would be cut into ", messages.size()));
    }
    if (messages.size() > 1) {  // The server would refuse only after the first had committed.
      ABSL_RETURN_IF_ERROR(CheckContext(model_, position() - options.rewind + tokens));
    }
    for (const int64_t count : messages) {
      if (options.should_stop && options.should_stop()) {
        return Failure(absl::StatusCode::kCancelled, Reason::kCancelled, "stopped on request");
      }
      const bool last = progress.tokens + count == tokens;
      Step step{.session = this,
                .draft = options.draft,
                .rewind = progress.tokens == 0 ? options.rewind : 0,
                .readout =
                    options.readout != Readout::kLogits || last ? options.readout : Readout::kNone};
      slice(step, progress.tokens, count);
      AppendResult result = std::move(AppendAll(client_, {&step, 1}).front());
      ABSL_RETURN_IF_ERROR(result.status);
      Extend(progress, count, std::move(result.outputs));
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

absl::StatusOr<Session> Session::Fork(std::string child_id) {
  ABSL_RETURN_IF_ERROR(CheckOpen());
  const absl::StatusOr<SessionInfo> child =
      client_.ForkSession({.model = model_.name,
                           .session = id_,
                           .epoch = epoch_,
                           .position = next_.position,
                           .request_id = NextRequestId(absl::HashOf(forks_, child_id)),
                           .child = child_id});
  if (!IsInDoubt(child.status())) ++forks_;
  ABSL_RETURN_IF_ERROR(child.status());
  return Session(client_, model_, std::move(child_id), *child);
}

absl::Status Session::Save() const {
  ABSL_RETURN_IF_ERROR(CheckOpen());
  return client_.SaveSession(model_.name, id_, epoch_).status();
}

absl::Status Session::Keep(bool keep) const {
  ABSL_RETURN_IF_ERROR(CheckOpen());
  return client_.KeepSession(model_.name, id_, epoch_, keep).status();
}

absl::StatusOr<Snapshot> Session::Export() const { return client_.ExportSession(model_.name, id_); }

absl::Status Session::Close() const {
  return epoch_ == 0 ? absl::OkStatus() : client_.CloseSession(model_.name, id_, epoch_);
}

std::string Session::NextRequestId(size_t content) const {
  return absl::StrCat(request_prefix_, "-", absl::Hex(next_.position), "-",
                      absl::Hex(absl::HashOf(next_.appends, content)));
}

absl::Status Session::CheckOpen() const {
  if (epoch_ != 0) return absl::OkStatus();
  return Failure(absl::StatusCode::kNotFound, Reason::kUnknownSession,
                 absl::StrCat("session '", id_, "' is not open yet: its first append opens it"));
}

std::vector<SessionAppend> Session::PrepareAll(std::span<const Step> steps,
                                               const SharedBatch* shared) {
  std::vector<SessionAppend> appends;
  appends.reserve(steps.size());
  SharedRows rows{.batch = shared};
  for (const Step& step : steps) {
    rows.first += std::exchange(rows.count, step.shared_tokens);
    appends.push_back(step.session->Prepare(step, rows));
  }
  return appends;
}

SessionAppend Session::Prepare(const Step& step, const SharedRows& rows) {
  // Shared values are never read here. So each such step is a new request, and cannot be mistaken
  // for other tokens that ended in doubt.
  const size_t content = rows.count == 0 ? Fingerprint(step) : ++shared_steps_;
  SessionAppend append{
      .model = model_.name,
      .session = id_,
      .open = epoch_ == 0,
      // With the old epoch, a step behind a rewind might run although the rewind was refused.
      .epoch = next_.epoch_unknown ? 0 : epoch_,
      .position = next_.position,
      .request_id = NextRequestId(content),
      .inputs = step.inputs,
      .token_ids = step.token_ids,
      .draft = step.draft,
      .rewind = step.rewind,
      .readout = step.readout,
      .shared = rows};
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
