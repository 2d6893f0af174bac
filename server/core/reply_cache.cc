#include "server/core/reply_cache.h"

#include <utility>

namespace rondo {
namespace {

int64_t CostOf(const ReplyCache::Reply& reply) {
  constexpr int64_t kBookkeepingBytes = 512;  // Tiny replies must not be free.
  return kBookkeepingBytes + static_cast<int64_t>(reply.payload->output_bytes());
}

}  // namespace

void ReplyCache::Add(Reply reply) {
  const int64_t cost = CostOf(reply);
  if (cost > capacity_bytes_) return;
  while (used_bytes_ + cost > capacity_bytes_) {
    const Reply& oldest = oldest_first_.front();
    used_bytes_ -= CostOf(oldest);
    index_.erase(Key(oldest.session, oldest.epoch, oldest.request_id));
    oldest_first_.pop_front();
  }
  used_bytes_ += cost;
  const Reply& added = oldest_first_.emplace_back(std::move(reply));
  index_.emplace(Key(added.session, added.epoch, added.request_id), &added);
}

const ReplyCache::Reply* ReplyCache::Find(Epoch session, Epoch epoch,
                                          std::string_view request_id) const {
  const auto found = index_.find(Key(session, epoch, request_id));
  return found == index_.end() ? nullptr : found->second;
}

}  // namespace rondo
