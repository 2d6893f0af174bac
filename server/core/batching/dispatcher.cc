#include "server/core/batching/dispatcher.h"

#include <cstring>
#include <utility>

namespace rondo {
namespace {

void SetRunning(Session& session, bool running) {
  session.running = running;
  if (const auto* fork = session.front<QueuedFork>()) fork->child->running = running;
}

}  // namespace

Dispatcher::Dispatcher(Context& context, Batcher& batcher, Mover& mover, Queues& queues,
                       std::span<std::byte> samples)
    : context_(context),
      batcher_(batcher),
      mover_(mover),
      queues_(queues),
      samples_(samples),
      lanes_(context.limits.lanes) {}

std::optional<Job> Dispatcher::Start(int lane) {
  while (std::optional<Batch> batch = batcher_.Take(lanes_)) {
    std::erase_if(batch->sessions, [this](Session* session) { return Excuse(*session); });
    if (batch->sessions.empty()) {
      queues_.Settle();
      continue;
    }
    for (Session* session : batch->sessions) {
      if (!session->on_errand()) SetRunning(*session, true);
    }
    lanes_[lane] = std::move(batch);
    return MakeJob(lane);
  }
  return std::nullopt;
}

bool Dispatcher::Excuse(Session& session) {
  if (session.on_errand()) {
    if (context_.failure) mover_.Abandon(session, absl::InternalError(context_.failure->message));
    return context_.failure.has_value();
  }
  // Deadlines need no timer: this is the last moment at which one can save any work.
  if (!queues_.FrontIsAbandoned(session)) return false;
  queues_.DropAbandoned(session);
  return true;
}

Job Dispatcher::MakeJob(int lane) {
  const Batch& batch = *lanes_[lane];
  if (batch.kind == Batch::Kind::kFork) {
    Session& parent = *batch.sessions.front();
    return ForkJob{.model = batch.model,
                   .from = parent.berth.slot,
                   .to = parent.front<QueuedFork>()->child->berth.slot,
                   .rewind = static_cast<int32_t>(parent.draft.dropped)};
  }
  if (batch.kind == Batch::Kind::kTokens) {
    BatchJob job{.model = batch.model};
    job.runs.reserve(batch.sessions.size());
    for (Session* session : batch.sessions) {
      job.runs.push_back(MakeRun(*session, SampleOf(lane, job.runs.size())));
    }
    return job;
  }
  std::vector<StateTransfer> states;
  states.reserve(batch.sessions.size());
  for (Session* session : batch.sessions) states.push_back(MakeTransfer(*session));
  if (batch.kind == Batch::Kind::kImport) return ImportJob{batch.model, std::move(states)};
  return ExportJob{batch.model, std::move(states)};
}

// A decode updates the session's slot in place. A prefill builds its state in the spare, and so
// leaves the session and its draft as they were until the commit swaps the two.
TokenRun Dispatcher::MakeRun(Session& session, std::byte* sample) const {
  const Slot slot = session.berth.slot;
  const Batcher::Run run = batcher_.NextRun(session);
  QueuedAppend* append = session.front<QueuedAppend>();
  if (append == nullptr) {
    return {.read_slot = slot,
            .write_slot = slot,
            .num_tokens = 1,
            .input = nullptr,
            .output = sample,
            .readout = run.readout,
            .rewind = static_cast<int32_t>(session.draft.dropped),
            .sampling = session.generator->SamplingAt(session.position)};
  }

  append->times.queue += context_.now - append->waiting_since;
  const ModelPlan& model = context_.ModelOf(session);
  const Payload& payload = *append->payload;
  const int64_t done = append->tokens_done;
  const Slot committed = session.has_state ? slot : kNoSlot;
  return {.read_slot = done == 0 ? committed : session.spare,
          .write_slot = append->phase() == Phase::kDecode ? slot : session.spare,
          .num_tokens = static_cast<int32_t>(run.tokens),
          .phase = append->phase(),
          .input = payload.staged_input() + done * model.input_bytes,
          .output = payload.staged_output() + done * model.OutputOf(run.readout).per_token,
          .readout = run.readout,
          .draft = append->draft,
          .rewind = done == 0 ? static_cast<int32_t>(session.draft.dropped + append->rewind) : 0};
}

StateTransfer Dispatcher::MakeTransfer(Session& session) const {
  if (session.on_errand()) return mover_.TransferOf(session);
  const auto* request = session.front<Export>();
  return {.slot = session.berth.slot,
          .state = (request != nullptr ? request->state : session.front<Arrival>()->state).get(),
          .rewind = static_cast<int32_t>(session.draft.dropped)};
}

void Dispatcher::Finish(int lane, const JobTimes& times) {
  const Batch batch = *std::exchange(lanes_[lane], std::nullopt);
  for (size_t index = 0; index < batch.sessions.size(); ++index) {
    Session& session = *batch.sessions[index];
    if (session.on_errand()) {
      if (!Excuse(session)) mover_.FinishTransfer(session);
      continue;
    }
    SetRunning(session, false);
    if (context_.failure) {
      queues_.DropAll(session, *context_.failure);
    } else {
      FinishWork(session, times, SampleOf(lane, index));
    }
  }
}

void Dispatcher::FinishWork(Session& session, const JobTimes& times, const std::byte* sample) {
  if (auto* append = session.front<QueuedAppend>()) return FinishRun(session, *append, times);
  if (session.front<Arrival>()) return queues_.CommitArrival(session);
  if (session.front<QueuedFork>()) return queues_.CommitFork(session);
  if (session.front<Export>()) return queues_.FinishExport(session);
  SampledToken token{};
  std::memcpy(&token, sample, sizeof(token));
  queues_.CommitStep(session, token);
}

void Dispatcher::FinishRun(Session& session, QueuedAppend& append, const JobTimes& times) {
  append.tokens_done += batcher_.NextRun(session).tokens;
  append.times.copy += times.copy;
  append.times.kernel += times.kernel;
  append.waiting_since = context_.now;
  if (append.tokens_done == append.tokens) return queues_.CommitAppend(session);
  if (session.live) return queues_.DropAbandoned(session);
  queues_.DropAll(session, Refuse(Reason::kSessionClosed, "session ", Quote(session.key.id),
                                  " was closed before the append could commit"));
}

std::byte* Dispatcher::SampleOf(int lane, size_t run) const {
  return &samples_[(lane * context_.limits.max_batch_sessions + run) * kStagingAlignment];
}

}  // namespace rondo
