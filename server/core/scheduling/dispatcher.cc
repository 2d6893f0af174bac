#include "server/core/scheduling/dispatcher.h"

#include <algorithm>
#include <utility>

namespace rondo {
namespace {

void AddRunning(Session& session, int works) {
  session.running += works;
  if (const auto* fork = session.front<QueuedFork>()) fork->child->running += works;
}

}  // namespace

Dispatcher::Dispatcher(Context& context, Batcher& batcher, StateStore& store, Queues& queues,
                       std::span<std::byte> memory)
    : context_(context),
      batcher_(batcher),
      mover_(store.mover()),
      cache_(store.cache()),
      queues_(queues),
      results_(reinterpret_cast<RunResults*>(memory.data())),
      lanes_(context.limits.lanes) {}

std::optional<Job> Dispatcher::Start(int lane) {
  while (std::optional<Batch> batch = batcher_.Take(lanes_)) {
    std::erase_if(batch->sessions, [&](Session* session) {
      return batch->is_move() ? CancelMove(*session) : CancelWork(*session);
    });
    if (batch->sessions.empty() && batch->kind != Batch::Kind::kOffload) {
      queues_.Settle();
      continue;
    }
    for (Session* session : batch->sessions) {
      if (!batch->is_move()) AddRunning(*session, 1);
    }
    lanes_[lane] = std::move(batch);
    return MakeJob(lane);
  }
  return std::nullopt;
}

// All of the batch's generations run ahead, or none, since one that was left out would miss a step.
// So would any that waits.
std::optional<Job> Dispatcher::StartAhead(int lane, int after_lane) {
  Batch& previous = *lanes_[after_lane];
  if (std::exchange(previous.tried_ahead, true) || context_.failure ||
      batcher_.TokensWait(previous.model)) {
    return std::nullopt;
  }
  std::vector<size_t> continuing;
  for (size_t index = 0; index < previous.sessions.size(); ++index) {
    Session& session = *previous.sessions[index];
    if (Queues::RunsLastStep(session)) continue;
    if (!queues_.PrepareStepAhead(session)) return std::nullopt;
    continuing.push_back(index);
  }
  if (continuing.empty()) return std::nullopt;

  Batch& batch = lanes_[lane].emplace(Batch::Kind::kTokens, previous.model, /*bulk=*/false);
  BatchJob job{.model = batch.model, .after_lane = after_lane};
  job.runs.reserve(continuing.size());
  for (const size_t index : continuing) {
    Session& session = *batch.sessions.emplace_back(previous.sessions[index]);
    queues_.PushStepAhead(session);
    AddRunning(session, 1);
    job.runs.push_back(
        RunAhead(session, ResultsOf(after_lane, index), ResultsOf(lane, job.runs.size())));
  }
  return job;
}

bool Dispatcher::CancelMove(Session& session) {
  if (context_.failure) mover_.Abandon(session, absl::InternalError(context_.failure->message));
  return context_.failure.has_value();
}

// Deadlines are checked here, just before a job starts. A timer could save no more work than that.
bool Dispatcher::CancelWork(Session& session) {
  if (!queues_.FrontIsAbandoned(session)) return false;
  queues_.DropAbandoned(session);
  return true;
}

Job Dispatcher::MakeJob(int lane) {
  using Kind = Batch::Kind;
  const Batch& batch = *lanes_[lane];
  if (batch.kind == Kind::kOffload) return cache_.entries().StartOffload();
  if (batch.kind == Kind::kFork) return MakeFork(*batch.sessions.front());
  if (batch.kind == Kind::kTokens) {
    BatchJob job{.model = batch.model};
    job.runs.reserve(batch.sessions.size());
    for (Session* session : batch.sessions) AddRun(*session, ResultsOf(lane, job.runs.size()), job);
    return job;
  }
  std::vector<StateTransfer> states;
  std::vector<PageTransfer> pages;
  for (Session* session : batch.sessions) {
    batch.is_move() ? mover_.AddCopies(*session, states, pages)
                    : AddTransfer(*session, states, pages);
  }
  if (batch.kind == Kind::kImport || batch.kind == Kind::kMoveIn) {
    return ImportJob{batch.model, std::move(states), std::move(pages)};
  }
  return ExportJob{batch.model, std::move(states), std::move(pages)};
}

ForkJob Dispatcher::MakeFork(Session& parent) const {
  const Allocation& from = parent.state.allocation();
  const Allocation& to = parent.front<QueuedFork>()->child->state.allocation();
  ForkJob job{.model = parent.key.model,
              .from = from.slot,
              .to = to.slot,
              .rewind = parent.state.dropped_tokens()};
  const PageCounts pages = context_.PageCountsOf(parent);
  for (int64_t page = pages.sealed; page < pages.held; ++page) {
    job.copies.push_back({.from = from.pages[page], .to = to.pages[page]});
  }
  return job;
}

void Dispatcher::AddRun(Session& session, RunResults& results, BatchJob& job) const {
  const Allocation& room = session.state.allocation();
  TokenRun& run = job.runs.emplace_back(
      TokenRun{.read_slot = session.has_state ? room.slot : kNoSlot,
               .write_slot = room.slot,
               .num_tokens = 0,
               .input = nullptr,
               .output = nullptr,
               .readout = Readout::kNone,
               .rewind = session.state.dropped_tokens(),
               .position = static_cast<int64_t>(session.position),
               .pages = room.copies.empty() ? room.pages : room.pages_with_copies});
  session.front<Step>() ? PlanStep(session, results, run) : PlanSlice(session, run, job);
  run.draws.output = results.draws;
}

TokenRun Dispatcher::RunAhead(Session& session, const RunResults& previous, RunResults& results) {
  const Allocation& room = session.state.allocation();
  TokenRun run{.read_slot = room.slot,
               .write_slot = room.slot,
               .num_tokens = 1,
               .readout = Readout::kNone,
               .position = static_cast<int64_t>(session.position + 1),
               .pages = room.pages,
               .drawn = previous.draws,
               .draws = session.generator->DrawAhead()};
  run.draws.output = results.draws;
  return run;
}

void Dispatcher::PlanStep(Session& session, RunResults& results, TokenRun& run) const {
  const Step& step = *session.front<Step>();
  run.num_tokens = static_cast<int32_t>(step.tokens());
  if (run.num_tokens == 0) run.write_slot = kNoSlot;
  run.draft = run.num_tokens > 1;
  run.ids = step.ids;
  run.head_guesses = step.head_guesses;
  run.guesses = results.head_guesses;
  run.draws = session.generator->DrawsOf(step);
}

// A decode updates the session's slot in place. A prefill builds its state in the scratch slot and
// past the committed tokens, and so leaves the session and its draft as they were until it commits.
void Dispatcher::PlanSlice(Session& session, TokenRun& run, BatchJob& job) const {
  const Allocation& room = session.state.allocation();
  QueuedAppend* append = session.front<QueuedAppend>();
  append->times.queue += context_.now - append->waiting_since;
  const ModelPlan& model = context_.ModelOf(session);
  const int64_t done = append->tokens_done;
  run.num_tokens = static_cast<int32_t>(append->tokens_running);
  run.phase = append->phase();
  run.readout = append->running_readout();
  run.input = append->payload->staged_input() + done * model.input_bytes;
  run.output = append->payload->staged_output() + done * model.OutputOf(run.readout).per_token;
  run.not_finite = &append->not_finite;
  const bool is_last = done + run.num_tokens == append->tokens;
  run.state_only = model.network && run.readout == Readout::kNone && !is_last;
  // An overflow usually shows in the output, but a language model's prefill often has no output.
  run.check_state =
      run.phase == Phase::kPrefill && (model.logits_bytes > 0 ? !run.state_only : append->outsized);
  run.draft = append->draft;
  run.position = static_cast<int64_t>(session.position + (done - append->rewind));
  if (run.phase == Phase::kPrefill) run.write_slot = room.scratch;
  if (done == 0) {
    run.rewind += static_cast<int32_t>(append->rewind);
    job.copies.insert(job.copies.end(), room.copies.begin(), room.copies.end());
  } else {
    run.read_slot = room.scratch;
    run.rewind = 0;
  }
  cache_.PlanSlice(session, run);
  if (append->is_prompt() && is_last) run.draws = session.generator->FirstDraw();
}

// For a part of an import or of an export, or a hit in the cache's host memory.
void Dispatcher::AddTransfer(Session& session, std::vector<StateTransfer>& states,
                             std::vector<PageTransfer>& pages) const {
  if (session.front<QueuedAppend>()) return cache_.AddRestore(session, states, pages);
  const Allocation& room = session.state.allocation();
  const auto* request = session.front<Export>();
  const Lease& state = request != nullptr ? request->state : session.front<IncomingState>()->state;
  PageRange range = request != nullptr ? request->pages : session.front<IncomingState>()->pages;
  if (state != nullptr) {
    states.push_back({.slot = room.slot,
                      .state = state.get(),
                      .rewind = session.state.dropped_tokens(),
                      .position = static_cast<int64_t>(session.position)});
  }
  if (state != nullptr && request != nullptr) {
    const PageCounts pages = context_.PageCountsOf(session);
    range.first = pages.sealed;
    range.count = pages.held - range.first;
  }
  for (int64_t index = 0; index < range.count; ++index) {
    pages.push_back({.page = room.pages[range.first + index],
                     .host = range.bytes.get() + index * context_.ModelOf(session).page_bytes});
  }
}

void Dispatcher::Finish(int lane, const JobTimes& times) {
  const Batch batch = *std::exchange(lanes_[lane], std::nullopt);
  if (batch.kind == Batch::Kind::kOffload) return cache_.entries().FinishOffload();
  const int64_t steps = std::ranges::count_if(
      batch.sessions, [](Session* session) { return session->front<Step>(); });
  if (batch.kind == Batch::Kind::kTokens) queues_.speculation(batch.model).NoteBatch(steps);
  for (size_t index = 0; index < batch.sessions.size(); ++index) {
    Session& session = *batch.sessions[index];
    if (batch.is_move()) {
      if (!CancelMove(session)) mover_.FinishCopies(session);
      continue;
    }
    AddRunning(session, -1);
    if (context_.failure) {
      queues_.DropAll(session, *context_.failure);
    } else {
      FinishWork(session, times, ResultsOf(lane, index));
    }
  }
}

void Dispatcher::FinishWork(Session& session, const JobTimes& times, const RunResults& results) {
  if (session.front<QueuedAppend>()) return FinishRun(session, times, results);
  if (session.front<IncomingState>()) return queues_.FinishImportPart(session);
  if (session.front<QueuedFork>()) return queues_.CommitFork(session);
  if (session.front<Export>()) return queues_.FinishExport(session);
  Step& step = *session.front<Step>();
  step.ids.insert(step.ids.end(), results.head_guesses, results.head_guesses + step.head_guesses);
  queues_.CommitStep(session, results.draws);
}

// The restoring of a cache hit counts as a slice of no tokens.
void Dispatcher::FinishRun(Session& session, const JobTimes& times, const RunResults& results) {
  QueuedAppend& append = *session.front<QueuedAppend>();
  cache_.FinishJob(session);
  append.tokens_done += append.tokens_running;
  append.times.copy += times.copy;
  append.times.kernel += times.kernel;
  append.waiting_since = context_.now;
  // A decode has already updated its session in place, so it commits all the same.
  if (append.not_finite && (append.phase() == Phase::kPrefill || !session.has_state)) {
    return queues_.DropFront(session, NotFinite(/*committed=*/false));
  }
  if (append.tokens_done == append.tokens) return queues_.CommitAppend(session, results.draws);
  if (session.live) return queues_.DropAbandoned(session);
  queues_.DropAll(session, Refuse(Reason::kSessionClosed, "session ", Quote(session.key.id),
                                  " was closed before the append could commit"));
}

Dispatcher::RunResults& Dispatcher::ResultsOf(int lane, size_t run) const {
  return results_[lane * context_.limits.max_batch_sessions + run];
}

}  // namespace rondo
