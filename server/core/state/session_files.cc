#include "server/core/state/session_files.h"

#include <algorithm>

#include "kernels/page.h"

namespace rondo {

void SessionFiles::Adopt(Session& session, int64_t reusable_pages) {
  State::File& file = session.state.file_;
  file.may_exist = true;
  file.saved_position = session.position;
  file.saved_pages = reusable_pages;
}

void SessionFiles::MarkChanged(Session& session) {
  if (!has_disk_ || !session.live || !session.has_state || session.is_sessionless()) return;
  State::File& file = session.state.file_;
  if (session.state.saved()) {
    file.unsaved.since = context_.now;
    unsaved_.PushBack(file.unsaved);
  }
  ++file.version;
  StartInterval(session);
  file.quiet.Unlink();
  file.quiet.since = context_.now;
  quiet_.PushBack(file.quiet);
}

void SessionFiles::StartInterval(Session& session) {
  State::File& file = session.state.file_;
  if (!session.live || session.state.saved() || file.interval.linked()) return;
  file.interval.since = context_.now;
  in_interval_.PushBack(file.interval);
}

void SessionFiles::RequestSave(Session& session) {
  State::File& file = session.state.file_;
  file.save_requested = true;
  file.interval.Unlink();
  file.quiet.Unlink();
}

void SessionFiles::RequestSaveOfFirst(SessionList& list) {
  context_.MarkDirty(*list.front());
  RequestSave(*list.front());
}

void SessionFiles::RequestDueSaves() {
  while (NextInterval() <= context_.now) RequestSaveOfFirst(in_interval_);
  while (NextQuiet() <= context_.now) RequestSaveOfFirst(quiet_);
}

void SessionFiles::RequestAllSaves() {
  while (!in_interval_.empty()) RequestSaveOfFirst(in_interval_);
  std::vector<SessionKey> left_behind;
  for (const auto& [key, removal] : removals_) {
    if (removal.step == Removal::Step::kFailed) left_behind.push_back(key);
  }
  std::ranges::sort(left_behind);  // The map's order differs from run to run.
  for (const SessionKey& key : left_behind) Remove(key);
}

absl::Time SessionFiles::NextDueSave() const { return std::min(NextInterval(), NextQuiet()); }

absl::Time SessionFiles::NextInterval() const {
  if (in_interval_.empty()) return absl::InfiniteFuture();
  return in_interval_.front()->state.file_.interval.since + context_.limits.save_interval;
}

absl::Time SessionFiles::NextQuiet() const {
  if (quiet_.empty() || context_.limits.save_interval == absl::InfiniteDuration()) {
    return absl::InfiniteFuture();
  }
  return quiet_.front()->state.file_.quiet.since + kSaveWhenQuiet;
}

absl::Duration SessionFiles::oldest_unsaved_change() const {
  if (unsaved_.empty()) return absl::ZeroDuration();
  return context_.now - unsaved_.front()->state.file_.unsaved.since;
}

void SessionFiles::PostponeSave(Session& session) {
  session.state.file_.save_requested = false;
  StartInterval(session);
}

uint64_t SessionFiles::BeginSave(Session& session) {
  State::File& file = session.state.file_;
  file.save_requested = false;
  file.may_exist = true;
  file.interval.Unlink();
  file.quiet.Unlink();
  return file.version;
}

void SessionFiles::EndSave(Session& session, const SessionFile& written, uint64_t version,
                           absl::Time began, const absl::Status& status) {
  if (!session.live) return;
  State::File& file = session.state.file_;
  if (status.ok()) {
    file.saved_position = written.position;
    file.saved_pages =
        context_.ModelOf(session).PagesAt(written.position, written.draft_tokens).sealed;
    file.saved_version = version;
    file.unsaved.Unlink();
    file.unsaved.since = began;
    if (!session.state.saved()) unsaved_.PushBack(file.unsaved);
  } else if (absl::IsNotFound(status)) {
    file.saved_pages = 0;
  }
  StartInterval(session);
}

void SessionFiles::OnEnded(Session& session, bool keep_file) {
  State::File& file = session.state.file_;
  for (ListHook* hook : {&file.unsaved, &file.interval, &file.quiet}) hook->Unlink();
  file.save_requested = false;
  // In a fleet, a session that was never saved has an empty file.
  file.may_exist = !keep_file && (file.may_exist || context_.in_fleet);
  if (file.may_exist) removals_.try_emplace(session.key);
}

void SessionFiles::OnDestroyed(const Session& session) {
  if (session.state.file_.may_exist) return Remove(session.key);
  if (context_.in_fleet) context_.unused_keys.push_back(session.key);
}

void SessionFiles::Remove(const SessionKey& key) {
  Removal& removal = removals_[key];
  removal.step = Removal::Step::kInFlight;
  removal.since = context_.now;
  ++removals_in_flight_;
  jobs_.push_back({.kind = DiskJob::Kind::kRemove, .file = {.key = key}});
}

void SessionFiles::RetryRemoval(const SessionKey& key) {
  const auto found = removals_.find(key);
  if (found != removals_.end() && found->second.step == Removal::Step::kFailed) Remove(key);
}

std::optional<Refusal> SessionFiles::CheckNoOldFile(const SessionKey& key) {
  const auto found = removals_.find(key);
  if (found == removals_.end()) return std::nullopt;
  if (found->second.step != Removal::Step::kFailed) {
    return Refuse(Reason::kOverloaded, "the file of an earlier session ", Quote(key.id),
                  " is still being removed");
  }
  Remove(key);
  return Refuse(Reason::kDiskFailed, "the file of an earlier session ", Quote(key.id),
                " could not be removed");
}

void SessionFiles::AwaitRemoval(const SessionKey& key, OnAnswer on_answered) {
  const auto found = removals_.find(key);
  if (found == removals_.end()) return std::move(on_answered)({});
  Removal& removal = found->second;
  if (auto refusal = CheckWaiters(removal.waiters.size())) {
    return std::move(on_answered)({.refusal = std::move(refusal)});
  }
  removal.waiters.push_back(std::move(on_answered));
  if (removal.step == Removal::Step::kFailed) Remove(key);
}

void SessionFiles::FinishRemoval(const SessionKey& key, const absl::Status& status) {
  --removals_in_flight_;
  Removal& removal = removals_.at(key);
  context_.on_state_event({.kind = StateEvent::Kind::kRemove,
                           .session = key,
                           .duration = context_.now - removal.since,
                           .status = status});
  Answer answer;
  if (!status.ok()) {
    answer.refusal = Refuse(Reason::kDiskFailed, "session ", Quote(key.id),
                            " has ended, but its file remains: ", status.message());
  }
  for (OnAnswer& waiter : std::exchange(removal.waiters, {})) std::move(waiter)(answer);
  removal.step = Removal::Step::kFailed;
  if (!status.ok()) return;
  removals_.erase(key);
  if (context_.in_fleet) context_.unused_keys.push_back(key);
}

}  // namespace rondo
