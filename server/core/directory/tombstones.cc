#include "server/core/directory/tombstones.h"

namespace rondo {

void Tombstones::Add(const SessionKey& key, const std::string& opening_request, Reason why) {
  by_opening_.emplace(oldest_first_.emplace_back(key, opening_request), why);
  Latest& latest = by_key_[key];
  latest.why = why;
  ++latest.remembered;

  if (oldest_first_.size() <= capacity_) return;
  const Opening& oldest = oldest_first_.front();
  by_opening_.erase(oldest);
  if (--by_key_[oldest.first].remembered == 0) by_key_.erase(oldest.first);
  oldest_first_.pop_front();
}

std::optional<Reason> Tombstones::FindLatest(const SessionKey& key) const {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return std::nullopt;
  return found->second.why;
}

std::optional<Reason> Tombstones::FindOpenedBy(const SessionKey& key,
                                               const std::string& request_id) const {
  const auto found = by_opening_.find(Opening(key, request_id));
  if (found == by_opening_.end()) return std::nullopt;
  return found->second;
}

}  // namespace rondo
