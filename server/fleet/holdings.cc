#include "server/fleet/holdings.h"

#include <chrono>
#include <utility>

namespace rondo {
namespace {

FleetDirectory::Entry HistoryOf(const FleetDirectory::Entry& entry) {
  return {.file = entry.file, .history = entry.history};
}

}  // namespace

absl::StatusOr<std::optional<FleetDirectory::Won>> Holdings::Swap(
    FleetDirectory& directory, const std::string& expected, const SessionKey& key,
    const FleetDirectory::Entry& entry) {
  const std::shared_lock in_doubt(swaps_);
  Holding holding{.key = key, .entry = entry};
  Update(holding);
  absl::StatusOr<std::optional<FleetDirectory::Won>> won = directory.Swap(expected, entry);
  if (won.ok() && won->has_value()) {
    holding.entry.history = (*won)->history;
    Update(holding);
  } else {
    Remove(entry.file);
  }
  return won;
}

std::optional<Holdings::Holding> Holdings::Find(const std::string& file) const {
  const std::lock_guard lock(mutex_);
  const auto found = holdings_.find(file);
  return found != holdings_.end() ? std::optional(found->second) : std::nullopt;
}

void Holdings::Update(const Holding& holding) {
  const std::lock_guard lock(mutex_);
  holdings_[holding.entry.file] = holding;
}

bool Holdings::Resize(const std::string& file, int64_t state_bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = holdings_.find(file);
  return found != holdings_.end() &&
         std::exchange(found->second.entry.state_bytes, state_bytes) != state_bytes;
}

void Holdings::Remove(const std::string& file) {
  const std::lock_guard lock(mutex_);
  const Holding holding = std::move(holdings_.extract(file).mapped());
  if (holding.vacating && !holding.entry.history.empty())
    histories_.push_front(HistoryOf(holding.entry));
  if (histories_.size() > max_histories_) histories_.pop_back();
  removed_.notify_all();
}

bool Holdings::AwaitEnd(const std::string& file, const std::string& ticket,
                        const std::function<void(const SessionKey&)>& urge) const {
  const auto is_over = [&] {
    const auto found = holdings_.find(file);
    return found == holdings_.end() || found->second.entry.ticket != ticket;
  };
  std::unique_lock lock(mutex_);
  for (int urges = 0; urges < 20 && !is_over(); ++urges) {
    urge(holdings_.at(file).key);
    removed_.wait_for(lock, std::chrono::milliseconds(50), is_over);
  }
  return is_over();
}

std::vector<FleetDirectory::Entry> Holdings::Snapshot() {
  const std::lock_guard no_doubt(swaps_);
  const std::lock_guard lock(mutex_);
  std::vector<FleetDirectory::Entry> entries;
  entries.reserve(holdings_.size() + histories_.size());
  for (const auto& [file, holding] : holdings_) {
    entries.push_back(holding.vacating ? HistoryOf(holding.entry) : holding.entry);
  }
  entries.insert(entries.end(), histories_.begin(), histories_.end());
  return entries;
}

}  // namespace rondo
