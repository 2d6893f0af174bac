#include "server/fleet/claim_table.h"

#include <chrono>
#include <utility>

namespace rondo {
namespace {

FleetDirectory::Entry HistoryOf(const FleetDirectory::Entry& entry) {
  return {.file = entry.file, .history = entry.history};
}

}  // namespace

absl::StatusOr<std::optional<FleetDirectory::SwapResult>> ClaimTable::CompareAndSwap(
    FleetDirectory& directory, const std::string& expected, const SessionKey& key,
    const FleetDirectory::Entry& entry) {
  const std::shared_lock in_flight(swaps_);
  HeldClaim claim{.key = key, .entry = entry};
  Update(claim);
  absl::StatusOr<std::optional<FleetDirectory::SwapResult>> swapped =
      directory.CompareAndSwap(expected, entry);
  if (swapped.ok() && swapped->has_value()) {
    claim.entry.history = (*swapped)->history;
    Update(claim);
  } else {
    Remove(entry.file);
  }
  return swapped;
}

std::optional<ClaimTable::HeldClaim> ClaimTable::Find(const std::string& file) const {
  const std::lock_guard lock(mutex_);
  const auto found = claims_.find(file);
  return found != claims_.end() ? std::optional(found->second) : std::nullopt;
}

void ClaimTable::Update(const HeldClaim& claim) {
  const std::lock_guard lock(mutex_);
  claims_[claim.entry.file] = claim;
}

void ClaimTable::Resize(const FleetDirectory::Entry& entry) {
  const std::lock_guard lock(mutex_);
  const auto found = claims_.find(entry.file);
  if (found == claims_.end() || found->second.entry.ticket != entry.ticket) return;
  found->second.entry.state_bytes = entry.state_bytes;
}

void ClaimTable::Remove(const std::string& file) {
  const std::lock_guard lock(mutex_);
  const HeldClaim claim = std::move(claims_.extract(file).mapped());
  if (claim.deleting && !claim.entry.history.empty()) histories_.push_front(HistoryOf(claim.entry));
  if (histories_.size() > max_histories_) histories_.pop_back();
  removed_.notify_all();
}

bool ClaimTable::AwaitEnd(const std::string& file, const std::string& ticket,
                          const std::function<void(const SessionKey&)>& request_release) const {
  const auto is_over = [&] {
    const auto found = claims_.find(file);
    return found == claims_.end() || found->second.entry.ticket != ticket;
  };
  std::unique_lock lock(mutex_);
  for (int attempts = 0; attempts < 20 && !is_over(); ++attempts) {
    request_release(claims_.at(file).key);
    removed_.wait_for(lock, std::chrono::milliseconds(50), is_over);
  }
  return is_over();
}

std::vector<FleetDirectory::Entry> ClaimTable::Snapshot() {
  const std::lock_guard no_swaps(swaps_);
  const std::lock_guard lock(mutex_);
  std::vector<FleetDirectory::Entry> entries;
  entries.reserve(claims_.size() + histories_.size());
  for (const auto& [file, claim] : claims_) {
    entries.push_back(claim.deleting ? HistoryOf(claim.entry) : claim.entry);
  }
  entries.insert(entries.end(), histories_.begin(), histories_.end());
  return entries;
}

}  // namespace rondo
