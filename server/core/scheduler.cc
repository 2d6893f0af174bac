// The scheduler's way out: accepted work either runs and commits, or is dropped.

#include "server/core/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

namespace rondo {
namespace {

std::list<Work>::iterator FirstNotRunning(Session& session) {
  return std::next(session.queue.begin(), session.running ? 1 : 0);
}

// Why nobody waits for this work any more, if it is an append and nobody does.
std::optional<Refusal> WhyAbandoned(const Work& work, absl::Time now) {
  const auto* append = std::get_if<QueuedAppend>(&work);
  if (append == nullptr) return std::nullopt;
  std::optional<Refusal> why;
  for (const Waiter& waiter : append->waiters) {
    why = waiter.WhyGone(now);
    if (!why) break;
  }
  return why;
}

// Lets the callers go that have left an append which others still wait for.
void DismissGoneWaiters(const Session& session, QueuedAppend& append, absl::Time now) {
  absl::erase_if(append.waiters, [&](const Waiter& waiter) {
    const std::optional<Refusal> why = waiter.WhyGone(now);
    if (why) waiter.Tell({.answer = session.MakeAnswer(why)});
    return why.has_value();
  });
}

}  // namespace

Scheduler::Scheduler(std::vector<ModelPlan> models, const Limits& limits, Epoch first_epoch)
    : models_(std::move(models)),
      limits_(limits),
      sessions_(models_, limits, first_epoch),
      batcher_(models_, limits, sessions_.ReserveSpares()),
      replies_(limits.reply_cache_bytes),
      lanes_(limits.lanes) {}

std::optional<Job> Scheduler::Start(int lane, absl::Time now) {
  const auto bulk_lanes = static_cast<int>(
      std::ranges::count_if(lanes_, [](const auto& batch) { return batch && batch->bulk; }));
  while (std::optional<Batch> batch = batcher_.Take(bulk_lanes)) {
    // Deadlines need no timer: this is the last moment at which one can save any work.
    std::erase_if(batch->sessions, [&](Session* session) {
      if (!WhyAbandoned(session->queue.front(), now)) return false;
      DropAbandoned(*session, now);
      Settle(*session, now);
      return true;
    });
    if (batch->sessions.empty()) continue;
    for (Session* session : batch->sessions) session->running = true;
    return MakeJob(lanes_[lane].emplace(*std::move(batch)), now);
  }
  return std::nullopt;
}

Job Scheduler::MakeJob(const Batch& batch, absl::Time now) {
  Session& first = *batch.sessions.front();
  const int model = first.key.model;
  if (const auto* request = std::get_if<Export>(&first.queue.front())) {
    return ExportJob{.model = model,
                     .states = {{.slot = first.slot,
                                 .state = request->state.get(),
                                 .rewind = static_cast<int32_t>(first.draft.dropped)}}};
  }
  if (const auto* request = std::get_if<Import>(&first.queue.front())) {
    return ImportJob{.model = model,
                     .states = {{.slot = first.slot, .state = request->state.get()}}};
  }

  BatchJob job{.model = model};
  job.runs.reserve(batch.sessions.size());
  for (Session* session : batch.sessions) {
    QueuedAppend& append = *session->front_append();
    append.times.queue += now - append.waiting_since;
    job.runs.push_back(MakeRun(*session));
  }
  return job;
}

// A decode updates the session's slot in place. A prefill builds its state in the spare, and so
// leaves the session and its draft as they were until the commit swaps the two.
TokenRun Scheduler::MakeRun(Session& session) const {
  const ModelPlan& model = models_[session.key.model];
  const QueuedAppend& append = *session.front_append();
  const Slot committed = session.has_state ? session.slot : kNoSlot;
  const bool first = append.tokens_done == 0;
  return {.read_slot = first ? committed : session.spare,
          .write_slot = append.phase() == Phase::kDecode ? session.slot : session.spare,
          .num_tokens = static_cast<int32_t>(batcher_.NextRunTokens(session)),
          .phase = append.phase(),
          .input = append.payload->staged_input() + append.tokens_done * model.input_bytes,
          .output = append.payload->staged_output() + append.tokens_done * model.output_bytes,
          .draft = append.draft,
          .rewind = first ? static_cast<int32_t>(session.draft.dropped + append.rewind) : 0};
}

void Scheduler::Finish(int lane, const absl::StatusOr<JobTimes>& result, absl::Time now) {
  if (!result.ok() && !failure_) {
    failure_ = Refuse(Reason::kDeviceFailed, "the device failed: ", result.status().message());
    std::list<Session>& busy = sessions_.busy();
    for (auto next = busy.begin(); next != busy.end();) {
      Session& session = *next++;  // Settling takes it off the list.
      DropAll(session, *failure_);
      Settle(session, now);
    }
  }

  const Batch batch = *std::exchange(lanes_[lane], std::nullopt);
  for (Session* session : batch.sessions) {
    session->running = false;
    if (failure_) {
      DropAll(*session, *failure_);
    } else {
      FinishWork(*session, *result, now);
    }
    Settle(*session, now);
  }
}

void Scheduler::FinishWork(Session& session, const JobTimes& times, absl::Time now) {
  if (QueuedAppend* append = session.front_append()) {
    append->tokens_done += batcher_.NextRunTokens(session);
    append->times.copy += times.copy;
    append->times.kernel += times.kernel;
    append->waiting_since = now;
    if (append->tokens_done < append->tokens) {
      if (session.live) return DropAbandoned(session, now);
      return DropAll(session, Refuse(Reason::kSessionClosed, "session ", Quote(session.key.id),
                                     " was closed before the append could commit"));
    }
    Commit(session, *append);
  } else if (auto* request = std::get_if<Export>(&session.queue.front())) {
    std::move(request->on_answered)({.epoch = session.epoch, .position = session.position});
  }
  session.has_state = true;
  Remove(session, session.queue.begin());
}

void Scheduler::Commit(Session& session, QueuedAppend& append) {
  if (append.phase() == Phase::kPrefill) std::swap(session.slot, session.spare);
  const Epoch named_epoch = std::exchange(session.epoch, append.next_epoch);
  session.position = append.end();
  session.draft = session.draft.After(append);

  const Answer answer{.epoch = session.epoch,
                      .position = session.position,
                      .rewindable_tokens = session.draft.rewindable};
  std::optional<AppendTimes> times = append.times;
  for (const Waiter& waiter : append.waiters) {
    waiter.Tell(
        {.answer = answer, .payload = append.payload, .times = std::exchange(times, std::nullopt)});
  }
  session.recent_commits.Add(named_epoch, append.request_id, append.position);
  replies_.Add({.session = session.first_epoch,
                .epoch = named_epoch,
                .request_id = std::move(append.request_id),
                .position = append.position,
                .tokens = append.tokens,
                .draft = append.draft,
                .rewind = append.rewind,
                .answer = answer,
                .payload = std::move(append.payload)});
}

// A job would spend the draft, which a second rewind may still need. Only the append that opens a
// session must run even if it is empty, to clear the slot.
void Scheduler::CommitEmptyAppends(Session& session, absl::Time now) {
  while (session.has_state && !session.running && !session.queue.empty()) {
    QueuedAppend* append = session.front_append();
    if (append == nullptr || append->tokens > 0) return;
    if (WhyAbandoned(session.queue.front(), now)) return DropAbandoned(session, now);
    Commit(session, *append);
    Remove(session, session.queue.begin());
  }
}

void Scheduler::DropAbandoned(Session& session, absl::Time now) {
  auto work = FirstNotRunning(session);
  std::optional<Refusal> why;
  for (; work != session.queue.end(); ++work) {
    why = WhyAbandoned(*work, now);
    if (why) break;
    if (auto* append = std::get_if<QueuedAppend>(&*work)) DismissGoneWaiters(session, *append, now);
  }
  if (!why) return;

  const bool was_opening = !session.has_state && work == session.queue.begin();
  if (was_opening) sessions_.End(session, std::nullopt);
  const Refusal earlier = Refuse(Reason::kEarlierAppendFailed,
                                 "an earlier append to this session failed: ", why->message);
  work = Drop(session, work, *why);
  while (work != session.queue.end()) {
    // An export names no position, so it can go ahead as long as there is a state.
    const bool survives = session.live && std::holds_alternative<Export>(*work);
    work = survives ? std::next(work) : Drop(session, work, earlier);
  }
}

void Scheduler::DropAll(Session& session, const Refusal& refusal) {
  for (auto work = FirstNotRunning(session); work != session.queue.end();) {
    work = Drop(session, work, refusal);
  }
}

Scheduler::WorkIterator Scheduler::Drop(Session& session, WorkIterator work,
                                        const Refusal& refusal) {
  const Answer answer = session.MakeAnswer(refusal);
  if (const auto* append = std::get_if<QueuedAppend>(&*work)) {
    for (const Waiter& waiter : append->waiters) waiter.Tell({.answer = answer});
  } else if (auto* request = std::get_if<Export>(&*work)) {
    std::move(request->on_answered)(answer);
  }
  return Remove(session, work);
}

Scheduler::WorkIterator Scheduler::Remove(Session& session, WorkIterator work) {
  if (work == session.queue.begin()) batcher_.Release(session);
  if (std::holds_alternative<QueuedAppend>(*work)) --queued_appends_;
  return session.queue.erase(work);
}

void Scheduler::Settle(Session& session, absl::Time now) {
  if (!session.queue.empty()) sessions_.MarkBusy(session);
  CommitEmptyAppends(session, now);
  if (!session.queue.empty()) {
    if (!session.running && session.line == nullptr) batcher_.Add(session);
  } else if (session.live) {
    sessions_.MarkIdle(session, now);
  } else {
    sessions_.Destroy(session);
  }
}

Census Scheduler::TakeCensus() const {
  return {.sessions = sessions_.live_by_model(),
          .session_bytes = sessions_.session_bytes(),
          .spare_bytes = sessions_.spare_bytes(),
          .queued_appends = queued_appends_,
          .reply_cache_bytes = replies_.used_bytes(),
          .expired_sessions = sessions_.expired()};
}

}  // namespace rondo
