#include "client/session.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/hash/hash.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "client/reason.h"
#include "client/sequencer.h"

namespace rondo::client {
namespace {

size_t Fingerprint(const Step& step) {
  // Shared values are never read here. So each such step is a new request, and cannot be mistaken
  // for other tokens that ended in doubt.
  static std::atomic<size_t> shared_steps = 0;
  if (step.shared_tokens != 0) return ++shared_steps;

  size_t sum = 0;  // The order of the tensors does not matter.
  for (const TensorView& input : step.inputs) {
    const std::string_view data(reinterpret_cast<const char*>(input.data.data()),
                                input.data.size());
    sum += absl::HashOf(input.name, input.dtype, input.shape, data);
  }
  return absl::HashOf(sum, absl::MakeConstSpan(step.token_ids), step.draft, step.rewind,
                      step.readout);
}

// The token counts of the messages that carry an input. There is at least one.
absl::StatusOr<std::vector<int64_t>> PlanMessages(const ModelInfo& model, int64_t tokens,
                                                  std::span<const int64_t> split) {
  if (model.max_append_tokens < 1 ||
      std::ranges::any_of(split, [](int64_t length) { return length < 1; })) {
    return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
                   "the lengths of a split, and the model's max_append_tokens, must be positive");
  }
  std::vector<int64_t> messages;
  while (tokens > 0) {
    int64_t piece = split.empty() ? tokens : std::min(tokens, split.front());
    if (split.size() > 1) split = split.subspan(1);
    tokens -= piece;
    while (piece > 0) piece -= messages.emplace_back(FirstMessageTokens(model, piece));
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

void Extend(Progress& progress, std::vector<Tensor> more) {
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
  const char sender = 0;
  const absl::StatusOr<std::vector<SessionAppend>> appends =
      Session::PrepareAll(steps, shared, &sender);
  if (!appends.ok()) return {steps.size(), {.status = appends.status()}};
  std::vector<AppendResult> results = client.Append(*appends);
  for (size_t i = 0; i < steps.size(); ++i) steps[i].session->Settle((*appends)[i], results[i]);
  return results;
}

Session::Session(Client client, ModelInfo model, std::string id, const SessionInfo& at)
    : client_(std::move(client)),
      model_(std::move(model)),
      id_(std::move(id)),
      sequencer_(std::make_unique<Sequencer>(model_.name, id_, at)) {}

Session::Session(Session&& other) noexcept = default;
Session& Session::operator=(Session&& other) noexcept = default;
Session::~Session() = default;

uint64_t Session::epoch() const { return sequencer_->epoch(); }
int64_t Session::position() const { return sequencer_->position(); }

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
  Progress progress{.outputs = EmptyOutputs(model_, options.readout)};
  const auto slice = [&](Step& step, int64_t first, int64_t count) {
    step.inputs = SliceTokens(inputs, first, count);
  };
  progress.status = Exclusively([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckInputs(model_, inputs));
    return AppendPieces(CountTokens(inputs), options, slice, progress);
  });
  return progress;
}

Progress Session::AppendTokens(std::span<const int32_t> token_ids, const AppendOptions& options) {
  Progress progress{.outputs = EmptyOutputs(model_, options.readout)};
  progress.status = Exclusively([&] { return AppendIds(token_ids, options, progress); });
  return progress;
}

absl::Status Session::AppendIds(std::span<const int32_t> token_ids, const AppendOptions& options,
                                Progress& progress) {
  ABSL_RETURN_IF_ERROR(CheckTokenIds(model_, token_ids));
  const auto slice = [&](Step& step, int64_t first, int64_t count) {
    step.token_ids = token_ids.subspan(first, count);
  };
  return AppendPieces(std::ssize(token_ids), options, slice, progress);
}

absl::Status Session::AppendPieces(int64_t tokens, const AppendOptions& options, Slicer slice,
                                   Progress& progress) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> messages,
                        PlanMessages(model_, tokens, options.split));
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
    Step step{
        .session = this,
        .draft = options.draft,
        .rewind = progress.tokens == 0 ? options.rewind : 0,
        .readout = options.readout != Readout::kLogits || last ? options.readout : Readout::kNone};
    slice(step, progress.tokens, count);
    const std::pair before(epoch(), position());
    AppendResult result = Commit(step);
    if (std::pair(epoch(), position()) != before) progress.tokens += count;
    const bool reply_lost = ReasonOf(result.status) == Reason::kReplyLost;
    if (!result.status.ok() && !reply_lost) return result.status;
    progress.cached_tokens += result.cached_tokens;
    // Without outputs, nothing was lost with the reply.
    if (reply_lost && count > 0 && !OutputsOf(model_, step.readout).empty()) return result.status;
    Extend(progress, std::move(result.outputs));
    if (options.on_progress) options.on_progress(progress.tokens);
  }
  return absl::OkStatus();
}

// An append rather than the Rewind call, because its result gives the new epoch even if the first
// reply was lost and is no longer saved.
absl::Status Session::Rewind(int64_t tokens) { return Append({}, {.rewind = tokens}).status; }

absl::StatusOr<Session> Session::Fork(std::string child_id) {
  ABSL_RETURN_IF_ERROR(CheckOpen());
  ABSL_ASSIGN_OR_RETURN(SessionFork fork, sequencer_->PrepareFork(child_id));
  const absl::StatusOr<SessionInfo> child = client_.ForkSession(fork);
  if (!IsVerdict(child.status())) sequencer_->LeaveInDoubt(std::move(fork));
  ABSL_RETURN_IF_ERROR(child.status());
  return Session(client_, model_, std::move(child_id), *child);
}

absl::Status Session::Save() const {
  ABSL_RETURN_IF_ERROR(CheckOpen());
  return client_.SaveSession(model_.name, id_, epoch()).status();
}

absl::Status Session::Keep(bool keep) const {
  ABSL_RETURN_IF_ERROR(CheckOpen());
  return client_.KeepSession(model_.name, id_, epoch(), keep).status();
}

absl::StatusOr<Snapshot> Session::Export() const { return client_.ExportSession(model_.name, id_); }

absl::Status Session::Close() const {
  return epoch() == 0 ? absl::OkStatus() : client_.CloseSession(model_.name, id_, epoch());
}

absl::Status Session::Exclusively(absl::FunctionRef<absl::Status()> work) {
  ABSL_RETURN_IF_ERROR(sequencer_->Hold(&work));
  const absl::Cleanup release = [this] { sequencer_->Release(); };
  return work();
}

absl::Status Session::CheckOpen() const {
  if (epoch() != 0) return absl::OkStatus();
  return Failure(absl::StatusCode::kNotFound, Reason::kUnknownSession,
                 absl::StrCat("session '", id_, "' is not open yet: its first append opens it"));
}

absl::StatusOr<std::vector<SessionAppend>> Session::PrepareAll(std::span<const Step> steps,
                                                               const SharedBatch* shared,
                                                               const void* sender) {
  for (size_t i = 0; i < steps.size(); ++i) {
    if (absl::Status status = steps[i].session->sequencer_->Hold(sender); !status.ok()) {
      for (const Step& held : steps.first(i)) held.session->sequencer_->Release();
      return status;
    }
  }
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
  SessionAppend append{.inputs = step.inputs,
                       .token_ids = step.token_ids,
                       .draft = step.draft,
                       .rewind = step.rewind,
                       .readout = step.readout,
                       .shared = rows};
  append.effort = EffortOf(model_, append.tokens());
  sequencer_->Prepare(append, Fingerprint(step));
  return append;
}

void Session::Settle(const SessionAppend& append, const AppendResult& result) {
  sequencer_->Settle(append, result);
  sequencer_->Release();
}

AppendResult Session::Commit(const Step& step) {
  const SessionAppend append = Prepare(step, {});
  AppendResult result = std::move(client_.Append({&append, 1}).front());
  sequencer_->Settle(append, result);
  return result;
}

}  // namespace rondo::client
