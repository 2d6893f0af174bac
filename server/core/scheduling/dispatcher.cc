#include "server/core/scheduling/dispatcher.h"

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
    std::erase_if(batch->sessions, [&](Session* session) {
      return batch->is_move() ? CancelMove(*session) : CancelWork(*session);
    });
    if (batch->sessions.empty()) {
      queues_.Settle();
      continue;
    }
    for (Session* session : batch->sessions) {
      if (!batch->is_move()) SetRunning(*session, true);
    }
    lanes_[lane] = std::move(batch);
    return MakeJob(lane);
  }
  return std::nullopt;
}

bool Dispatcher::CancelMove(Session& session) {
  if (context_.failure) mover_.Abandon(session, absl::InternalError(context_.failure->message));
  return context_.failure.has_value();
}

// Deadlines need no timer: this is the last moment at which one can save any work.
bool Dispatcher::CancelWork(Session& session) {
  if (!queues_.FrontIsAbandoned(session)) return false;
  queues_.DropAbandoned(session);
  return true;
}

Job Dispatcher::MakeJob(int lane) {
  using Kind = Batch::Kind;
  const Batch& batch = *lanes_[lane];
  if (batch.kind == Kind::kFork) return MakeFork(*batch.sessions.front());
  if (batch.kind == Kind::kTokens) {
    BatchJob job{.model = batch.model};
    job.runs.reserve(batch.sessions.size());
    for (Session* session : batch.sessions) AddRun(*session, SampleOf(lane, job.runs.size()), job);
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
  for (int64_t page = context_.SealedPagesOf(parent); page < context_.PagesOf(parent); ++page) {
    job.copies.push_back({.from = from.pages[page], .to = to.pages[page]});
  }
  return job;
}

// A decode updates the session's slot in place. A prefill builds its state in the scratch slot and
// past the committed tokens, and so leaves the session and its draft as they were until it commits.
void Dispatcher::AddRun(Session& session, std::byte* sample, BatchJob& job) const {
  const Allocation& room = session.state.allocation();
  TokenRun& run = job.runs.emplace_back(
      TokenRun{.read_slot = session.has_state ? room.slot : kNoSlot,
               .write_slot = room.slot,
               .num_tokens = 1,
               .input = nullptr,
               .output = sample,
               .readout = Readout::kNone,
               .rewind = session.state.dropped_tokens(),
               .position = static_cast<int64_t>(session.position),
               .pages = room.copies.empty() ? room.pages : room.pages_with_copies});
  QueuedAppend* append = session.front<QueuedAppend>();
  if (append == nullptr) {
    run.sampling = session.generator->SamplingAt(session.position);
    return;
  }

  append->times.queue += context_.now - append->waiting_since;
  const ModelPlan& model = context_.ModelOf(session);
  const int64_t done = append->tokens_done;
  run.num_tokens = static_cast<int32_t>(append->tokens_running);
  run.phase = append->phase();
  run.readout = append->running_readout();
  run.input = append->payload->staged_input() + done * model.input_bytes;
  run.output = append->payload->staged_output() + done * model.OutputOf(run.readout).per_token;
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
}

// For a part of an import or of an export.
void Dispatcher::AddTransfer(Session& session, std::vector<StateTransfer>& states,
                             std::vector<PageTransfer>& pages) const {
  const Allocation& room = session.state.allocation();
  const auto* request = session.front<Export>();
  const Lease& state = request != nullptr ? request->state : session.front<Arrival>()->state;
  PageRange range = request != nullptr ? request->pages : session.front<Arrival>()->pages;
  if (state != nullptr) {
    states.push_back(
        {.slot = room.slot, .state = state.get(), .rewind = session.state.dropped_tokens()});
  }
  if (state != nullptr && request != nullptr) {
    range.first = context_.SealedPagesOf(session);
    range.count = context_.PagesOf(session) - range.first;
  }
  for (int64_t index = 0; index < range.count; ++index) {
    pages.push_back({.page = room.pages[range.first + index],
                     .host = range.bytes.get() + index * context_.ModelOf(session).page_bytes});
  }
}

void Dispatcher::Finish(int lane, const JobTimes& times) {
  const Batch batch = *std::exchange(lanes_[lane], std::nullopt);
  for (size_t index = 0; index < batch.sessions.size(); ++index) {
    Session& session = *batch.sessions[index];
    if (batch.is_move()) {
      if (!CancelMove(session)) mover_.FinishCopies(session);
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
  if (session.front<Arrival>()) return queues_.FinishImportPart(session);
  if (session.front<QueuedFork>()) return queues_.CommitFork(session);
  if (session.front<Export>()) return queues_.FinishExport(session);
  SampledToken token{};
  std::memcpy(&token, sample, sizeof(token));
  queues_.CommitStep(session, token);
}

void Dispatcher::FinishRun(Session& session, QueuedAppend& append, const JobTimes& times) {
  append.tokens_done += append.tokens_running;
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
