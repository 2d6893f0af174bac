#include "server/core/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "server/core/directory/directory.h"
#include "server/core/directory/session_table.h"
#include "server/core/scheduling/admission.h"
#include "server/core/scheduling/batcher.h"
#include "server/core/scheduling/dispatcher.h"
#include "server/core/scheduling/ownership.h"
#include "server/core/scheduling/queues.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/reply_cache.h"
#include "server/core/state/state_store.h"

namespace rondo {

// Each part uses only those before it.
struct Scheduler::Parts {
  Parts(Options& options, absl::Time now)
      : context{.models = options.models,
                .limits = options.limits,
                .on_state_event = std::move(options.on_state_event),
                .in_fleet = options.in_fleet,
                .now = now},
        directory(options.limits.max_tombstones, options.folder),
        sessions(context, directory, std::move(options.quotas), options.first_epoch,
                 options.folder),
        replies(options.limits.reply_cache_bytes),
        store(context, options.memory.subspan(Dispatcher::DrawBytes(options.limits)),
              options.folder.has_value()),
        batcher(context, store),
        queues(context, sessions, replies, batcher, store),
        admission(context, directory, sessions, replies, store, queues),
        ownership(context, directory, sessions, replies, store, queues),
        dispatcher(context, batcher, store, queues,
                   options.memory.first(Dispatcher::DrawBytes(options.limits))) {}

  // Every event that changes anything goes through here.
  void Handle(absl::Time now, auto event) {
    context.now = now;
    event();
    do {
      queues.Settle();
    } while (admission.Advance() || ownership.Advance());
  }

  Answer AnswerFor(const SessionKey& key, std::optional<Refusal> refusal) const {
    const Session* session = sessions.Find(key);
    if (session != nullptr) return session->MakeAnswer(std::move(refusal));
    return {.refusal = std::move(refusal)};
  }

  // Wraps a callback for Ownership::Await, so that it goes through Handle whether it runs at once
  // or during a later event.
  auto AsEvent(auto event) {
    return [this, event = std::move(event)](std::optional<Refusal> refusal) mutable {
      Handle(context.now, [&] { event(std::move(refusal)); });
    };
  }

  // A callback that admits the request. If that is refused, the answer gives the position of the
  // session `key`.
  auto Admitting(auto request, const SessionKey& key) {
    return AsEvent(
        [this, key, request = std::move(request)](std::optional<Refusal> refusal) mutable {
          if (!refusal) refusal = admission.Admit(request);
          if (refusal) std::move(request.on_answered)(AnswerFor(key, std::move(refusal)));
        });
  }

  void Submit(auto request, absl::Time now) {
    const SessionKey key = request.session;
    Handle(now, [&] { ownership.Await(key, Admitting(std::move(request), key)); });
  }

  // In a fleet, waits until this replica owns the append's key. An append without a valid key does
  // not wait.
  void AwaitKey(const Append& append, auto event, absl::Time now) {
    context.now = now;
    const bool is_bad = append.refusal && (append.refusal->reason == Reason::kBadRequest ||
                                           append.session.model == SessionKey::kNoModel);
    if (is_bad || append.session.id.empty()) return AsEvent(std::move(event))(std::nullopt);
    ownership.Await(append.session, AsEvent(std::move(event)));
  }

  void FailDevice(const absl::Status& status);

  Context context;
  Directory directory;
  SessionTable sessions;
  ReplyCache replies;
  StateStore store;
  Batcher batcher;
  Queues queues;
  Admission admission;
  Ownership ownership;
  Dispatcher dispatcher;
};

void Scheduler::Parts::FailDevice(const absl::Status& status) {
  context.failure = Refuse(Reason::kDeviceFailed, "the device failed: ", status.message());
  sessions.busy().ForEach([&](Session& session) { queues.DropAll(session, *context.failure); });
  queues.MarkAllWaitingDirty();
  store.OnDeviceFailed();
}

int64_t Scheduler::MemoryBytes(std::span<const ModelPlan> models, const Limits& limits,
                               bool has_folder) {
  return Dispatcher::DrawBytes(limits) + StateStore::MemoryBytes(models, limits, has_folder);
}

Scheduler::Scheduler(Options options, absl::Time now)
    : parts_(std::make_unique<Parts>(options, now)) {
  if (!options.folder) return;
  parts_->Handle(now, [&] {
    for (FolderContents::Found& found : options.folder->sessions) {
      const int64_t reusable_pages = found.reusable_pages;
      parts_->store.AddSaved(parts_->sessions.Load(std::move(found)), reusable_pages);
    }
  });
}

Scheduler::~Scheduler() = default;

void Scheduler::Submit(const std::shared_ptr<AppendCall>& call, absl::Time now) {
  constexpr size_t kPrefetchGroup = 32;  // The data of this many appends fits the L1 cache.
  const size_t count = call->appends.size();
  call->outcomes.resize(count);
  // The extra count stops OnAnswered from running before the loop is over.
  call->unanswered_ = count + 1;
  for (size_t index = 0; index < count; ++index) {
    if (index % kPrefetchGroup == 0) {
      parts_->admission.PrefetchFor(
          std::span(call->appends).subspan(index, std::min(kPrefetchGroup, count - index)));
    }
    auto admit = [this, call, index](std::optional<Refusal> refusal) {
      Append& append = call->appends[index];
      const Waiter waiter(call, index);
      // Nor may it run before this payload is freed, since the caller then owns the call again.
      ++call->unanswered_;
      if (!refusal) refusal = parts_->admission.Admit(append, waiter);
      if (refusal)
        waiter.Respond({.answer = parts_->AnswerFor(append.session, std::move(refusal))});
      append.payload.reset();
      if (--call->unanswered_ == 0) call->OnAnswered();
    };
    parts_->AwaitKey(call->appends[index], std::move(admit), now);
  }
  if (--call->unanswered_ == 0) call->OnAnswered();
}

void Scheduler::Cancel(AppendCall& call, absl::Time now) {
  if (call.unanswered_ == 0) return;
  call.cancelled_ = true;
  parts_->Handle(now, [&] {
    for (const Append& append : call.appends) {
      Session* session = parts_->sessions.Find(append.session);
      if (session != nullptr) parts_->queues.DropAbandoned(*session);
    }
  });
}

void Scheduler::Submit(const std::shared_ptr<GenerateCall>& call, absl::Time now) {
  auto admit = [this, call](std::optional<Refusal> refusal) {
    if (!refusal) refusal = parts_->admission.Admit(call);
    call->prompt.payload.reset();
    if (!refusal) return;
    call->OnEnded(parts_->AnswerFor(call->prompt.session, std::move(refusal)),
                  FinishReason::kUnfinished);
  };
  parts_->AwaitKey(call->prompt, std::move(admit), now);
}

void Scheduler::Acknowledge(GenerateCall& call, int64_t tokens, absl::Time now) {
  const bool was_full = call.unsent_ >= parts_->context.limits.max_unsent_tokens;
  call.unsent_ -= tokens;
  if (!was_full || call.session_ == nullptr) return;
  parts_->Handle(now, [&] { parts_->context.MarkDirty(*call.session_); });
}

void Scheduler::Cancel(GenerateCall& call, absl::Time now) {
  call.cancelled_ = true;
  if (call.session_ == nullptr) return;
  parts_->Handle(now, [&] { parts_->queues.DropAbandoned(*call.session_); });
}

void Scheduler::Submit(Export request, absl::Time now) { parts_->Submit(std::move(request), now); }

void Scheduler::Submit(Fork request, absl::Time now) {
  const SessionKey parent = request.parent;
  const SessionKey child{.model = parent.model, .id = request.child_id, .owner = parent.owner};
  parts_->Handle(now, [&] {
    parts_->ownership.AwaitBoth(child, parent, parts_->Admitting(std::move(request), parent));
  });
}

void Scheduler::Submit(Save request, absl::Time now) { parts_->Submit(std::move(request), now); }

void Scheduler::Submit(Import request, absl::Time now) { parts_->Submit(std::move(request), now); }

void Scheduler::Submit(const AbortImport& request, absl::Time now) {
  parts_->Handle(now, [&] { parts_->admission.Admit(request); });
}

void Scheduler::Submit(Close request, absl::Time now) {
  // The append that follows such a close waits for the key by itself.
  if (!request.successor) {
    request.on_answered =
        parts_->ownership.AfterLeaving(request.session, std::move(request.on_answered));
  }
  parts_->Submit(std::move(request), now);
}

void Scheduler::WhenOwned(const SessionKey& key, Visit visit, absl::Time now) {
  parts_->Handle(now, [&] {
    parts_->ownership.Await(key,
                            [this, visit = std::move(visit)](std::optional<Refusal> why) mutable {
                              std::move(visit)(std::move(why), parts_->context.now);
                            });
  });
}

Answer Scheduler::Submit(const Keep& request, absl::Time now) {
  std::optional<Refusal> refusal;
  parts_->Handle(now, [&] { refusal = parts_->admission.Admit(request); });
  return parts_->AnswerFor(request.session, std::move(refusal));
}

Answer Scheduler::Describe(const SessionKey& key) const {
  if (parts_->context.failure) return {.refusal = parts_->context.failure};
  const Session* session = parts_->sessions.Find(key);
  if (session == nullptr) return {.refusal = parts_->sessions.WhyGone(key)};
  return session->MakeAnswer();
}

std::optional<Generation> Scheduler::LatestGeneration(const SessionKey& key) const {
  const Session* session = parts_->sessions.Find(key);
  return session != nullptr ? session->record.generation : std::nullopt;
}

ListResult Scheduler::List(const Listing& listing) const { return parts_->sessions.List(listing); }

std::vector<int64_t> Scheduler::SessionsOf(const std::string& owner) const {
  return parts_->sessions.SessionsOf(owner);
}

SchedulerStats Scheduler::CollectStats() const {
  SchedulerStats stats{.reply_cache_bytes = parts_->replies.used_bytes()};
  parts_->queues.Count(stats);
  parts_->sessions.Count(stats);
  parts_->store.Count(stats);
  return stats;
}

std::optional<Job> Scheduler::Start(int lane, absl::Time now) {
  std::optional<Job> job;
  parts_->Handle(now, [&] { job = parts_->dispatcher.Start(lane); });
  return job;
}

std::optional<Job> Scheduler::StartAhead(int lane, int after_lane, absl::Time now) {
  std::optional<Job> job;
  parts_->Handle(now, [&] { job = parts_->dispatcher.StartAhead(lane, after_lane); });
  return job;
}

void Scheduler::Finish(int lane, const absl::StatusOr<JobTimes>& result, absl::Time now) {
  parts_->Handle(now, [&] {
    if (!result.ok() && !parts_->context.failure) parts_->FailDevice(result.status());
    parts_->dispatcher.Finish(lane, result.value_or(JobTimes{}));
  });
}

bool Scheduler::lane_busy(int lane) const { return parts_->dispatcher.lane_busy(lane); }

std::vector<DiskJob> Scheduler::TakeDiskJobs() { return parts_->store.TakeDiskJobs(); }

std::vector<Tombstone> Scheduler::TakeTombstones() { return parts_->directory.TakeNew(); }

void Scheduler::FinishDiskJob(const SessionKey& key, const absl::Status& status, absl::Time now) {
  parts_->Handle(now, [&] { parts_->store.FinishDiskJob(key, status); });
}

std::vector<FleetJob> Scheduler::TakeFleetJobs() {
  std::vector<FleetJob> jobs = parts_->sessions.TakeResizes();
  std::ranges::move(parts_->ownership.TakeJobs(), std::back_inserter(jobs));
  return jobs;
}

void Scheduler::FinishGrowth(const SessionKey& key, uint64_t grant, bool granted, absl::Time now) {
  Session* session = parts_->sessions.Find(key);
  if (session == nullptr || session->awaited_grant != grant) return;
  parts_->Handle(now, [&] { parts_->queues.FinishGrowth(*session, granted); });
}

void Scheduler::FinishClaim(const SessionKey& key, absl::StatusOr<Claimed> claimed,
                            absl::Time now) {
  parts_->Handle(now, [&] { parts_->ownership.FinishClaim(key, std::move(claimed)); });
}

void Scheduler::FinishLeaving(const SessionKey& key, const absl::Status& status, absl::Time now) {
  parts_->Handle(now, [&] { parts_->ownership.FinishLeaving(key, status); });
}

void Scheduler::Release(const SessionKey& key, absl::Time now) {
  parts_->Handle(now, [&] { parts_->ownership.Release(key); });
}

void Scheduler::Tick(absl::Time now) {
  parts_->context.now = now;
  if (NextTick() > now) return;
  parts_->Handle(now, [&] {
    while (parts_->sessions.NextExpiry() <= now) {
      parts_->queues.End(*parts_->sessions.longest_idle(), Reason::kSessionExpired);
    }
    parts_->store.files().RequestDueSaves();
    parts_->ownership.RetryDue();
  });
}

absl::Time Scheduler::NextTick() const {
  if (parts_->context.stopping || parts_->context.failure) return absl::InfiniteFuture();
  return std::min({parts_->sessions.NextExpiry(), parts_->store.files().NextDueSave(),
                   parts_->ownership.NextRetry()});
}

void Scheduler::StopAdmitting(absl::Time now) {
  parts_->context.stopping = true;
  parts_->Handle(now, [&] { parts_->queues.MarkAllWaitingDirty(); });
}

void Scheduler::SaveAll(absl::Time now) {
  parts_->context.frozen = true;
  parts_->Handle(now, [&] { parts_->store.files().RequestAllSaves(); });
}

void Scheduler::ReleaseAll(absl::Time now) {
  parts_->Handle(now, [&] { parts_->ownership.ReleaseAll(); });
}

bool Scheduler::idle() const {
  return parts_->sessions.busy().empty() && parts_->store.idle() && parts_->ownership.idle();
}

int64_t Scheduler::files_out_of_date() const {
  return parts_->store.files().unsaved_sessions() + parts_->store.files().files_to_remove();
}

}  // namespace rondo
