#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "server/base/limits.h"
#include "server/base/refusal.h"
#include "server/core/disk_job.h"
#include "server/core/fleet_job.h"
#include "server/core/request.h"

namespace rondo {

// What is known of each key apart from its live session: a tombstone for each session that has
// ended, and its identity's usage on other replicas. A request that opens a session names no epoch,
// so only a tombstone stops a late duplicate of it from opening the session again.
//
// A lone server starts with the tombstones of its state folder, and adds each new one to them. A
// replica imports a key's entry from the fleet as it claims the key, and exports it as it gives the
// key up.
class Directory {
 public:
  // Of the sessions that were closed or have expired, it remembers the latest `max_tombstones`. One
  // that is lost keeps its tombstone, and its key, until it is closed.
  Directory(int64_t max_tombstones, const std::optional<FolderContents>& folder);

  void Import(const SessionKey& key, const DirectoryEntry& entry);
  DirectoryEntry Export(const SessionKey& key);

  void Add(Tombstone tombstone);
  // Call when a session's first work commits. It queues a tombstone that says "lost" for the state
  // folder, which applies if a later run finds neither the session's file nor a newer tombstone.
  void NoteOpened(const SessionKey& key, const SessionRecord& record);
  // Returns whether the key had a lost session.
  bool CloseIfLost(const SessionKey& key);
  // Removes the tombstones of a session whose file turns out to be in the state folder.
  void Revive(const SessionKey& key, const std::string& opening_request);
  // Remembers the last epoch of a session that ends without a tombstone, as when its first work
  // fails.
  void NoteEpoch(const SessionKey& key, Epoch epoch);
  // The tombstones to write to the state folder, since the last call.
  std::vector<Tombstone> TakeNew() { return std::exchange(new_, {}); }

  // Why the latest session with this key ended.
  std::optional<Reason> FindLatest(const SessionKey& key) const;
  // The id of the request that created the key's lost session. Empty if it has none, or if that is
  // not known.
  std::string LostOpening(const SessionKey& key) const;
  // Why the session that this request created ended, even if the key has been used again since.
  std::optional<Reason> FindOpenedBy(const SessionKey& key, const std::string& request_id) const;
  Epoch LastEpoch(const SessionKey& key) const;
  // What the key's owner had in the whole fleet, apart from this key, when the key was imported.
  Usage FleetUsage(const SessionKey& key) const;

  std::string FileOf(const SessionKey& key) const { return file_name_(key); }
  int64_t lost_sessions() const { return std::ssize(lost_) + std::ssize(damaged_files_); }

 private:
  using Tombstones = std::list<Tombstone>;

  struct Entry {
    std::vector<Tombstones::iterator> tombstones;  // The latest last.
    Epoch last_epoch{};
    std::optional<Usage> fleet_usage;  // Set from Import until Export.
  };

  void Insert(Tombstone tombstone);
  void Erase(Tombstones::iterator tombstone);
  const Entry& EntryOf(const SessionKey& key) const;

  const size_t max_tombstones_;
  Tombstones ended_;  // The oldest first.
  Tombstones lost_;
  absl::flat_hash_map<SessionKey, Entry> entries_;
  absl::flat_hash_map<std::pair<SessionKey, std::string>, Tombstones::iterator> by_opening_;
  std::vector<Tombstone> new_;

  // Unreadable files that were found at the start. Their sessions are lost, and are known only by
  // file name.
  absl::flat_hash_set<std::string> damaged_files_;
  std::function<std::string(const SessionKey&)> file_name_;
};

}  // namespace rondo
