#include "server/core/sessions/reply_cache.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/hash/hash.h"
#include "server/core/sessions/prefetch.h"

namespace rondo {
namespace {

// Many small allocations that lived this long would scatter all others across the heap.
constexpr size_t kBlockEntries = 256;

size_t PlaceInBlock(uint64_t number) { return (number - 1) % kBlockEntries; }

uint64_t ReplyDigest(const ReplyCache::Chain& chain, Epoch epoch, std::string_view request_id) {
  return absl::HashOf(chain.first, epoch, request_id);
}

}  // namespace

void ReplyCache::Add(Chain& chain, Reply reply) {
  constexpr int64_t kBookkeepingBytes = 512;  // Tiny replies must not be free.
  const int64_t cost = kBookkeepingBytes + static_cast<int64_t>(reply.payload->output_bytes());
  if (cost > capacity_bytes_) return;
  while (used_bytes_ + cost > capacity_bytes_) DropOldest();
  used_bytes_ += cost;
  const uint64_t number = next_number_++;
  if (chain.first == 0) chain.first = number;
  if (blocks_.empty() || blocks_.back().size() == kBlockEntries) {
    blocks_.emplace_back().reserve(kBlockEntries);
  }
  const uint64_t digest = ReplyDigest(chain, reply.epoch, reply.request_id);
  std::byte* delivered_to = nullptr;
  if (reply.payload->delivers()) delivered_to = std::exchange(reply.payload, {})->staged_output();
  index_[digest] =
      &blocks_.back().emplace_back(digest, cost, chain, delivered_to, std::move(reply));
  chain.latest = number;
}

void ReplyCache::DropOldest() {
  // The oldest have long left the processor's caches, but it is known which will be next.
  constexpr uint64_t kAhead = 8;
  if (oldest_number_ + 2 * kAhead < next_number_) {
    Prefetch(EntryOf(oldest_number_ + 2 * kAhead));
    const Entry& soon = EntryOf(oldest_number_ + kAhead);
    if (soon.reply.payload != nullptr) Prefetch(*soon.reply.payload);
    index_.prefetch(soon.digest);
  }
  const size_t place = PlaceInBlock(oldest_number_++);
  Entry& oldest = blocks_.front()[place];
  used_bytes_ -= oldest.cost;
  index_.erase(oldest.digest);
  oldest.reply.payload.reset();
  if (place + 1 == kBlockEntries) blocks_.pop_front();
}

const ReplyCache::Entry& ReplyCache::EntryOf(uint64_t number) const {
  const size_t place = PlaceInBlock(oldest_number_) + (number - oldest_number_);
  return blocks_[place / kBlockEntries][place % kBlockEntries];
}

ReplyCache::Reply ReplyCache::Entry::Whole() const {
  Reply whole = reply;
  if (whole.payload == nullptr) whole.payload = Payload::Delivering(nullptr, nullptr, delivered_to);
  return whole;
}

std::optional<ReplyCache::Reply> ReplyCache::Find(const Chain& chain, Epoch epoch,
                                                  std::string_view request_id) const {
  const auto found = index_.find(ReplyDigest(chain, epoch, request_id));
  if (found == index_.end()) return std::nullopt;
  const Entry& entry = *found->second;
  const bool same = entry.chain.first == chain.first && entry.reply.epoch == epoch &&
                    entry.reply.request_id == request_id;
  return same ? std::optional(entry.Whole()) : std::nullopt;
}

void ReplyCache::PrefetchFind(const Chain& chain, Epoch epoch, std::string_view request_id) const {
  index_.prefetch(ReplyDigest(chain, epoch, request_id));
}

std::vector<ReplyCache::Reply> ReplyCache::Latest(const Chain& chain, int64_t max_replies,
                                                  int64_t max_bytes) const {
  std::vector<Reply> replies;
  uint64_t number = chain.latest;
  while (number >= oldest_number_ && std::ssize(replies) < max_replies) {
    const Entry& entry = EntryOf(number);
    max_bytes -= entry.cost;
    if (max_bytes < 0) break;
    replies.push_back(entry.Whole());
    number = entry.chain.latest;
  }
  std::ranges::reverse(replies);
  return replies;
}

}  // namespace rondo
