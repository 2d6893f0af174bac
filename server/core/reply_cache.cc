#include "server/core/reply_cache.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace rondo {
namespace {

int64_t CostOf(const ReplyCache::Reply& reply) {
  constexpr int64_t kBookkeepingBytes = 512;  // Tiny replies must not be free.
  return kBookkeepingBytes + static_cast<int64_t>(reply.payload->output_bytes());
}

}  // namespace

void ReplyCache::Add(Trail& trail, Reply reply) {
  const int64_t cost = CostOf(reply);
  if (cost > capacity_bytes_) return;
  for (; used_bytes_ + cost > capacity_bytes_; ++oldest_number_) {
    used_bytes_ -= CostOf(oldest_first_.front().reply);
    index_.erase(oldest_first_.front().key());
    oldest_first_.pop_front();
  }
  used_bytes_ += cost;
  const uint64_t number = oldest_number_ + oldest_first_.size();
  if (trail.first == 0) trail.first = number;
  const Entry& added = oldest_first_.emplace_back(trail, std::move(reply));
  index_.emplace(added.key(), &added.reply);
  trail.latest = number;
}

const ReplyCache::Reply* ReplyCache::Find(const Trail& trail, Epoch epoch,
                                          std::string_view request_id) const {
  const auto found = index_.find(Key(trail.first, epoch, request_id));
  return found == index_.end() ? nullptr : found->second;
}

std::vector<ReplyCache::Reply> ReplyCache::Latest(const Trail& trail, int64_t max_replies,
                                                  int64_t max_bytes) const {
  std::vector<Reply> replies;
  uint64_t number = trail.latest;
  while (number >= oldest_number_ && std::ssize(replies) < max_replies) {
    const Entry& entry = oldest_first_[number - oldest_number_];
    max_bytes -= CostOf(entry.reply);
    if (max_bytes < 0) break;
    replies.push_back(entry.reply);
    number = entry.trail.latest;
  }
  std::ranges::reverse(replies);
  return replies;
}

}  // namespace rondo
