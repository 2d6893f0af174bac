#include "server/core/reply_cache.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/hash/hash.h"
#include "server/core/prefetch.h"

namespace rondo {
namespace {

uint64_t ReplyDigest(const ReplyCache::Trail& trail, Epoch epoch, std::string_view request_id) {
  return absl::HashOf(trail.first, epoch, request_id);
}

}  // namespace

void ReplyCache::Add(Trail& trail, Reply reply) {
  constexpr int64_t kBookkeepingBytes = 512;  // Tiny replies must not be free.
  const int64_t cost = kBookkeepingBytes + static_cast<int64_t>(reply.payload->output_bytes());
  if (cost > capacity_bytes_) return;
  while (used_bytes_ + cost > capacity_bytes_) DropOldest();
  used_bytes_ += cost;
  const uint64_t number = oldest_number_ + oldest_first_.size();
  if (trail.first == 0) trail.first = number;
  const uint64_t digest = ReplyDigest(trail, reply.epoch, reply.request_id);
  index_[digest] = &oldest_first_.emplace_back(digest, cost, trail, std::move(reply));
  trail.latest = number;
}

void ReplyCache::DropOldest() {
  // The oldest have long left the processor's caches, but it is known which will be next.
  constexpr size_t kAhead = 8;
  if (oldest_first_.size() > 2 * kAhead) {
    Prefetch(oldest_first_[2 * kAhead]);
    const Entry& soon = oldest_first_[kAhead];
    Prefetch(*soon.reply.payload);
    index_.prefetch(soon.digest);
  }
  used_bytes_ -= oldest_first_.front().cost;
  index_.erase(oldest_first_.front().digest);
  oldest_first_.pop_front();
  ++oldest_number_;
}

const ReplyCache::Reply* ReplyCache::Find(const Trail& trail, Epoch epoch,
                                          std::string_view request_id) const {
  const auto found = index_.find(ReplyDigest(trail, epoch, request_id));
  if (found == index_.end()) return nullptr;
  const Entry& entry = *found->second;
  const bool same = entry.trail.first == trail.first && entry.reply.epoch == epoch &&
                    entry.reply.request_id == request_id;
  return same ? &entry.reply : nullptr;
}

void ReplyCache::PrefetchFind(const Trail& trail, Epoch epoch, std::string_view request_id) const {
  index_.prefetch(ReplyDigest(trail, epoch, request_id));
}

std::vector<ReplyCache::Reply> ReplyCache::Latest(const Trail& trail, int64_t max_replies,
                                                  int64_t max_bytes) const {
  std::vector<Reply> replies;
  uint64_t number = trail.latest;
  while (number >= oldest_number_ && std::ssize(replies) < max_replies) {
    const Entry& entry = oldest_first_[number - oldest_number_];
    max_bytes -= entry.cost;
    if (max_bytes < 0) break;
    replies.push_back(entry.reply);
    number = entry.trail.latest;
  }
  std::ranges::reverse(replies);
  return replies;
}

}  // namespace rondo
