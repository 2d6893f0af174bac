#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/core/disk_job.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/session_list.h"

namespace rondo {

// Knows whether each session's file is up to date, when its next save is due, and which files are
// still to be removed. Mover does the reading and writing.
class SessionFiles {
 public:
  SessionFiles(Context& context, bool has_disk) : context_(context), has_disk_(has_disk) {}

  bool has_disk() const { return has_disk_; }

  // Call Adopt for a session that was found in the folder, and MarkChanged after any change to a
  // state or a record.
  static void Adopt(Session& session, int64_t reusable_pages);
  void MarkChanged(Session& session);

  // These request saves: of one session, of those that are due, and of all.
  static void RequestSave(Session& session);
  void RequestDueSaves();
  void RequestAllSaves();
  absl::Time NextDueSave() const;
  // Cancels the request for a save. If the session is unsaved, a new save_interval begins.
  void PostponeSave(Session& session);

  // Call these around each write. BeginSave returns the version that will be written.
  static uint64_t BeginSave(Session& session);
  void EndSave(Session& session, const SessionFile& written, uint64_t version, absl::Time began,
               const absl::Status& status);

  // A session's file goes in two steps: its removal is pending from when the session ends, and
  // starts once no job has the session. Until it is over the key cannot be used again, or a crash
  // would bring the old session back in the place of the new.
  void OnEnded(Session& session, bool keep_file);
  void OnDestroyed(const Session& session);
  void Remove(const SessionKey& key);
  void RetryRemoval(const SessionKey& key);  // If one has failed.
  bool IsBeingRemoved(const SessionKey& key) const { return removals_.contains(key); }
  std::optional<Refusal> CheckNoOldFile(const SessionKey& key);
  // Answers when the key has no file to be removed, or the removal fails.
  void AwaitRemoval(const SessionKey& key, OnAnswer on_answered);

  std::vector<DiskJob> TakeRemovals() { return std::exchange(jobs_, {}); }
  void FinishRemoval(const SessionKey& key, const absl::Status& status);

  bool idle() const { return removals_in_flight_ == 0; }
  int64_t unsaved_sessions() const { return unsaved_.size(); }
  absl::Duration oldest_unsaved_change() const;
  int64_t files_to_remove() const { return std::ssize(removals_); }

 private:
  struct Removal {
    enum class Step { kPending, kInFlight, kFailed };

    Step step = Step::kPending;
    absl::Time since;
    std::vector<OnAnswer> waiters;
  };

  absl::Time NextInterval() const;
  absl::Time NextQuiet() const;
  void RequestSaveOfFirst(SessionList& list);
  void StartInterval(Session& session);

  Context& context_;
  const bool has_disk_;
  // Unsaved sessions, ordered by the `since` of their hooks in State::File. A session whose save
  // has been requested is only in `unsaved_`.
  SessionList unsaved_;
  SessionList in_interval_;
  SessionList quiet_;

  absl::flat_hash_map<SessionKey, Removal> removals_;
  int64_t removals_in_flight_ = 0;
  std::vector<DiskJob> jobs_;
};

}  // namespace rondo
