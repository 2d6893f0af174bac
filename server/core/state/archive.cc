#include "server/core/state/archive.h"

#include <algorithm>
#include <iterator>

namespace rondo {
namespace {

SessionFile Outline(const Session& session) {
  return {.key = session.key,
          .position = session.position,
          .draft_tokens = static_cast<int32_t>(session.draft.rewindable)};
}

}  // namespace

Archive::Archive(Context& context, std::span<std::byte> buffers) : context_(context) {
  const size_t buffer_bytes = buffers.size() / context.limits.disk_lanes;
  for (size_t offset = 0; offset < buffers.size(); offset += buffer_bytes) {
    lanes_.push_back({.buffer = &buffers[offset]});
  }
}

void Archive::Adopt(Session& session) {
  session.may_have_file = true;
  session.saved_position = session.position;
}

void Archive::MarkChanged(Session& session) {
  if (!has_disk() || !session.live || !session.has_state) return;
  if (session.saved()) ++unsaved_sessions_;
  ++session.version;
  StartInterval(session);
}

void Archive::StartInterval(Session& session) {
  if (!session.live || session.saved() || session.unsaved.linked()) return;
  session.unsaved_since = context_.now;
  unsaved_.Join(session.unsaved);
}

void Archive::WantSave(Session& session) {
  session.unsaved.Leave();
  session.save_wanted = true;
  context_.Touch(session);
}

void Archive::WantDueSaves() {
  while (NextDueSave() <= context_.now) WantSave(*unsaved_.front());
}

void Archive::WantAllSaves() {
  while (!unsaved_.empty()) WantSave(*unsaved_.front());
  std::vector<SessionKey> left_behind;
  for (const auto& [key, removal] : removals_) {
    if (removal.stage == Removal::Stage::kFailed) left_behind.push_back(key);
  }
  std::ranges::sort(left_behind);  // The map's order differs from run to run.
  for (const SessionKey& key : left_behind) Remove(key);
}

absl::Time Archive::NextDueSave() const {
  if (unsaved_.empty()) return absl::InfiniteFuture();
  return unsaved_.front()->unsaved_since + context_.limits.save_interval;
}

void Archive::PutOffSave(Session& session) {
  session.save_wanted = false;
  StartInterval(session);
}

void Archive::RequestLane(Session& session, bool awaited) {
  (awaited ? awaited_ : background_).Join(session.errand_turn);
}

Session* Archive::GrantLane() {
  if (awaited_.empty() && background_.empty()) return nullptr;
  const auto lane = std::ranges::find(lanes_, nullptr, &Lane::session);
  if (lane == lanes_.end()) return nullptr;
  const bool background = awaited_.empty() || (background_next_ && !background_.empty());
  background_next_ = !background;
  lane->session = (background ? background_ : awaited_).PopFront();
  lane->session->disk_lane = static_cast<int>(lane - lanes_.begin());
  return lane->session;
}

void Archive::ReleaseLane(Session& session) {
  if (!session.disk_lane) return;
  Lane& lane = lanes_[*std::exchange(session.disk_lane, std::nullopt)];
  lane = {.buffer = lane.buffer};
  StartInterval(session);
}

void Archive::Capture(Session& session) {
  Lane& lane = lanes_[*session.disk_lane];
  lane.captured = true;
  lane.file = Outline(session);
  lane.file.record = session.record;
  lane.version = session.version;
  lane.since = context_.now;
  session.save_wanted = false;
  session.unsaved.Leave();
}

void Archive::Write(Session& session, std::byte* state) {
  Lane& lane = lanes_[*session.disk_lane];
  lane.job = DiskJob::Kind::kWrite;
  session.may_have_file = true;
  jobs_.push_back({.kind = *lane.job, .file = lane.file, .state = state});
}

void Archive::Read(Session& session) {
  Lane& lane = lanes_[*session.disk_lane];
  lane.job = DiskJob::Kind::kRead;
  jobs_.push_back({.kind = *lane.job, .file = Outline(session), .state = lane.buffer});
}

void Archive::OnEnded(Session& session, bool keep_file) {
  if (!session.saved()) --unsaved_sessions_;
  session.unsaved.Leave();
  session.save_wanted = false;
  if (!session.on_errand()) session.errand_turn.Leave();
  // In a fleet, a session that was never saved has an empty file.
  session.may_have_file = !keep_file && (session.may_have_file || context_.in_fleet);
  if (session.may_have_file) removals_.try_emplace(session.key);
}

void Archive::OnDestroyed(const Session& session) {
  if (session.may_have_file) return Remove(session.key);
  if (context_.in_fleet) context_.vacated.push_back(session.key);
}

void Archive::Remove(const SessionKey& key) {
  Removal& removal = removals_[key];
  removal.stage = Removal::Stage::kInFlight;
  removal.since = context_.now;
  ++removals_in_flight_;
  jobs_.push_back({.kind = DiskJob::Kind::kRemove, .file = {.key = key}});
}

void Archive::RetryRemoval(const SessionKey& key) {
  const auto found = removals_.find(key);
  if (found != removals_.end() && found->second.stage == Removal::Stage::kFailed) Remove(key);
}

std::optional<Refusal> Archive::CheckNoOldFile(const SessionKey& key) {
  const auto found = removals_.find(key);
  if (found == removals_.end()) return std::nullopt;
  if (found->second.stage != Removal::Stage::kFailed) {
    return Refuse(Reason::kOverloaded, "the file of an earlier session ", Quote(key.id),
                  " is still being removed");
  }
  Remove(key);
  return Refuse(Reason::kDiskFailed, "the file of an earlier session ", Quote(key.id),
                " could not be removed");
}

void Archive::AwaitRemoval(const SessionKey& key, OnAnswer on_answered) {
  const auto found = removals_.find(key);
  if (found == removals_.end()) return std::move(on_answered)({});
  Removal& removal = found->second;
  if (auto refusal = CheckWaiters(removal.waiters.size())) {
    return std::move(on_answered)({.refusal = std::move(refusal)});
  }
  removal.waiters.push_back(std::move(on_answered));
  if (removal.stage == Removal::Stage::kFailed) Remove(key);
}

Session* Archive::FinishJob(const SessionKey& key, const absl::Status& status) {
  const auto lane = std::ranges::find_if(
      lanes_, [&](const Lane& each) { return each.job && each.session->key == key; });
  if (lane == lanes_.end()) {
    FinishRemoval(key, status);
    return nullptr;
  }
  if (std::exchange(lane->job, std::nullopt) == DiskJob::Kind::kWrite) FinishWrite(*lane, status);
  return lane->session;
}

void Archive::FinishWrite(Lane& lane, const absl::Status& status) {
  Session& session = *lane.session;
  failing_ = !status.ok();
  context_.on_state_event({.kind = StateEvent::Kind::kSave,
                           .session = session.key,
                           .from = session.tier,
                           .bytes = context_.ModelOf(session).state_bytes,
                           .duration = context_.now - lane.since,
                           .status = status});
  if (!status.ok() || !session.live) return;
  session.saved_position = lane.file.position;
  if (!session.saved() && lane.version == session.version) --unsaved_sessions_;
  session.saved_version = lane.version;
}

void Archive::FinishRemoval(const SessionKey& key, const absl::Status& status) {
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
  removal.stage = Removal::Stage::kFailed;
  if (!status.ok()) return;
  removals_.erase(key);
  if (context_.in_fleet) context_.vacated.push_back(key);
}

bool Archive::idle() const {
  return awaited_.empty() && background_.empty() && removals_in_flight_ == 0 &&
         std::ranges::all_of(lanes_, [](const Lane& lane) { return lane.session == nullptr; });
}

}  // namespace rondo
