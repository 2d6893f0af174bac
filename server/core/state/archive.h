#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/core/context.h"
#include "server/core/disk_job.h"
#include "server/core/sessions/line.h"
#include "server/core/sessions/session.h"

namespace rondo {

// Knows how each session's file stands, and is the source of all disk jobs.
//
// A read or a write needs one of the disk's lanes, each of which has a buffer for any state. A
// session that has a lane never waits for anything that needs another, so they cannot deadlock.
class Archive {
 public:
  // `buffers` is divided among the lanes. If it is empty, there is no disk.
  Archive(Context& context, std::span<std::byte> buffers);

  bool has_disk() const { return !lanes_.empty(); }
  // The last write failed. Writes that nobody waits for are then put off.
  bool failing() const { return failing_; }

  // Call for a session that was found in the folder, and after any change to a state or record.
  static void Adopt(Session& session);
  void MarkChanged(Session& session);

  // These set Session::save_wanted: for those unsaved for save_interval, and for all.
  void WantDueSaves();
  void WantAllSaves();
  absl::Time NextDueSave() const;
  // Clears it. If the session is unsaved, another interval begins.
  void PutOffSave(Session& session);

  // Work that someone waits for and work that nobody does take turns at the lanes.
  void RequestLane(Session& session, bool awaited);
  Session* GrantLane();  // Null if no lane is free or nobody wants one.
  void ReleaseLane(Session& session);

  // For a session that has a lane. Capture notes what the next Write will say of the session.
  std::byte* buffer(const Session& session) const { return lanes_[*session.disk_lane].buffer; }
  bool captured(const Session& session) const { return lanes_[*session.disk_lane].captured; }
  void Capture(Session& session);
  void Write(Session& session, std::byte* state);
  void Read(Session& session);

  // A session's file goes in two steps: it is doomed as the session ends, and removed once no job
  // has the session. Until then the key cannot be used again, or a crash would bring the old
  // session back in the place of the new.
  void OnEnded(Session& session, bool keep_file);
  void OnDestroyed(const Session& session);
  void Remove(const SessionKey& key);
  void RetryRemoval(const SessionKey& key);  // If one has failed.
  bool IsDoomed(const SessionKey& key) const { return removals_.contains(key); }
  std::optional<Refusal> CheckNoOldFile(const SessionKey& key);
  // Answers when the key has no doomed file, or its removal fails.
  void AwaitRemoval(const SessionKey& key, OnAnswer on_answered);

  std::vector<DiskJob> TakeJobs() { return std::exchange(jobs_, {}); }

  // Returns the session whose read or write this was. It still has its lane.
  Session* FinishJob(const SessionKey& key, const absl::Status& status);

  bool idle() const;
  int64_t unsaved_sessions() const { return unsaved_sessions_; }
  int64_t doomed_files() const { return std::ssize(removals_); }

 private:
  struct Lane {
    std::byte* buffer;
    Session* session = nullptr;
    bool captured = false;
    SessionFile file;  // As captured, as is the version.
    uint64_t version = 0;
    std::optional<DiskJob::Kind> job;
    absl::Time since;
  };

  struct Removal {
    enum class Stage { kDoomed, kInFlight, kFailed };

    Stage stage = Stage::kDoomed;
    absl::Time since;
    std::vector<OnAnswer> waiters;
  };

  void WantSave(Session& session);
  void StartInterval(Session& session);
  void FinishWrite(Lane& lane, const absl::Status& status);
  void FinishRemoval(const SessionKey& key, const absl::Status& status);

  Context& context_;
  std::vector<Lane> lanes_;
  Line awaited_;
  Line background_;
  bool background_next_ = false;
  bool failing_ = false;

  Line unsaved_;  // Those whose saves are yet to be wanted, the longest unsaved first.
  int64_t unsaved_sessions_ = 0;

  absl::flat_hash_map<SessionKey, Removal> removals_;
  int64_t removals_in_flight_ = 0;
  std::vector<DiskJob> jobs_;
};

}  // namespace rondo
