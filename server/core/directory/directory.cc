#include "server/core/directory/directory.h"

#include <algorithm>
#include <iterator>

namespace rondo {

Directory::Directory(int64_t max_tombstones, const std::optional<FolderContents>& folder)
    : max_tombstones_(max_tombstones) {
  if (!folder) return;
  file_name_ = folder->file_name;
  damaged_files_.insert(folder->unusable.begin(), folder->unusable.end());
  for (const Tombstone& tombstone : folder->tombstones) Insert(tombstone);
  if (damaged_files_.empty()) return;
  for (const Tombstone& tombstone : lost_) damaged_files_.erase(FileOf(tombstone.key));
}

void Directory::Import(const SessionKey& key, const DirectoryEntry& entry) {
  entries_[key] = {.last_epoch = entry.history.last_epoch, .fleet_usage = entry.other_usage};
  for (const auto& [opening_request, why] : entry.history.endings) {
    Insert({.key = key, .opening_request = opening_request, .why = why});
  }
  if (entry.lost) Insert({.key = key, .why = Reason::kSessionLost});
}

DirectoryEntry Directory::Export(const SessionKey& key) {
  DirectoryEntry exported{.history = {.last_epoch = LastEpoch(key)},
                          .lost = FindLatest(key) == Reason::kSessionLost};
  std::vector<History::Ending>& endings = exported.history.endings;
  for (const auto& tombstones = entries_.at(key).tombstones; !tombstones.empty();) {
    const Tombstone& latest = *tombstones.back();
    // A lost session is exported as closed, since `exported.lost` overrides that until it really
    // is. The placeholder that Import adds for a lost key has no opening request, and is left out.
    const bool lost = latest.why == Reason::kSessionLost;
    if (endings.size() < History::kMaxEndings && !(lost && latest.opening_request.empty())) {
      endings.push_back({latest.opening_request, lost ? Reason::kSessionClosed : latest.why});
    }
    Erase(tombstones.back());
  }
  std::ranges::reverse(endings);
  entries_.erase(key);
  return exported;
}

void Directory::Add(Tombstone tombstone) {
  new_.push_back(tombstone);
  Insert(std::move(tombstone));
}

void Directory::NoteOpened(const SessionKey& key, const SessionRecord& record) {
  new_.push_back({key, record.opening_request, Reason::kSessionLost, record.epoch});
}

bool Directory::CloseIfLost(const SessionKey& key) {
  if (FindLatest(key) != Reason::kSessionLost) return false;
  const bool has_tombstone = damaged_files_.empty() || damaged_files_.erase(FileOf(key)) == 0;
  Add({.key = key,
       .opening_request = has_tombstone ? EntryOf(key).tombstones.back()->opening_request : "",
       .why = Reason::kSessionClosed,
       .last_epoch = LastEpoch(key)});
  return true;
}

void Directory::Revive(const SessionKey& key, const std::string& opening_request) {
  for (const Tombstones::iterator tombstone : std::vector(EntryOf(key).tombstones)) {
    if (tombstone->why == Reason::kSessionLost || tombstone->opening_request == opening_request) {
      Erase(tombstone);
    }
  }
}

void Directory::NoteEpoch(const SessionKey& key, Epoch epoch) {
  if (const auto entry = entries_.find(key); entry != entries_.end()) {
    entry->second.last_epoch = std::max(entry->second.last_epoch, epoch);
  }
}

void Directory::Insert(Tombstone tombstone) {
  std::pair opening(tombstone.key, tombstone.opening_request);
  if (const auto earlier = by_opening_.find(opening); earlier != by_opening_.end()) {
    Erase(earlier->second);
  }
  Tombstones& list = tombstone.why == Reason::kSessionLost ? lost_ : ended_;
  const auto added = list.insert(list.end(), std::move(tombstone));
  by_opening_.emplace(std::move(opening), added);
  entries_[added->key].tombstones.push_back(added);
  NoteEpoch(added->key, added->last_epoch);
  if (ended_.size() > max_tombstones_) Erase(ended_.begin());
}

void Directory::Erase(Tombstones::iterator tombstone) {
  const auto entry = entries_.find(tombstone->key);
  std::erase(entry->second.tombstones, tombstone);
  if (entry->second.tombstones.empty() && !entry->second.fleet_usage) entries_.erase(entry);
  by_opening_.erase(std::pair(tombstone->key, tombstone->opening_request));
  (tombstone->why == Reason::kSessionLost ? lost_ : ended_).erase(tombstone);
}

const Directory::Entry& Directory::EntryOf(const SessionKey& key) const {
  static const Entry empty;
  const auto found = entries_.find(key);
  return found == entries_.end() ? empty : found->second;
}

std::optional<Reason> Directory::FindLatest(const SessionKey& key) const {
  if (!damaged_files_.empty() && damaged_files_.contains(FileOf(key))) return Reason::kSessionLost;
  const auto& tombstones = EntryOf(key).tombstones;
  return tombstones.empty() ? std::nullopt : std::optional(tombstones.back()->why);
}

std::string Directory::LostOpening(const SessionKey& key) const {
  const auto& tombstones = EntryOf(key).tombstones;
  const bool lost = !tombstones.empty() && tombstones.back()->why == Reason::kSessionLost;
  return lost ? tombstones.back()->opening_request : "";
}

std::optional<Reason> Directory::FindOpenedBy(const SessionKey& key,
                                              const std::string& request_id) const {
  const auto found = by_opening_.find(std::pair(key, request_id));
  return found == by_opening_.end() ? std::nullopt : std::optional(found->second->why);
}

Epoch Directory::LastEpoch(const SessionKey& key) const { return EntryOf(key).last_epoch; }

Usage Directory::FleetUsage(const SessionKey& key) const {
  return EntryOf(key).fleet_usage.value_or(Usage{});
}

}  // namespace rondo
