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
  return absl::HashOf(chain.share, chain.first, epoch, request_id);
}

}  // namespace

void ReplyCache::Add(Chain& chain, const std::string& owner, Reply reply) {
  constexpr int64_t kBookkeepingBytes = 512;  // Tiny replies must not be free.
  const int64_t cost = kBookkeepingBytes + static_cast<int64_t>(reply.payload->output_bytes());
  if (chain.share == nullptr) chain.share = &shares_[owner];
  Share& share = *chain.share;
  if (!MakeRoom(share, cost)) return;
  used_bytes_ += cost;
  share.used_bytes += cost;
  const uint64_t number = share.next_number++;
  if (chain.first == 0) chain.first = number;
  if (share.blocks.empty() || share.blocks.back().size() == kBlockEntries) {
    share.blocks.emplace_back().reserve(kBlockEntries);
  }
  const uint64_t digest = ReplyDigest(chain, reply.epoch, reply.request.request_id);
  const uint64_t delivered_to = reply.payload->place();
  if (reply.payload->delivers()) reply.payload.reset();
  index_[digest] =
      &share.blocks.back().emplace_back(digest, cost, chain, delivered_to, std::move(reply));
  chain.latest = number;
}

bool ReplyCache::MakeRoom(Share& own, int64_t cost) {
  if (cost > capacity_bytes_) return false;
  while (used_bytes_ + cost > capacity_bytes_) {
    Share* largest = &own;
    int64_t most = own.used_bytes + cost;
    for (auto& [owner, other] : shares_) {
      if (2 * most >= used_bytes_ + cost) break;  // Nobody can have more than one who has half.
      if (other.used_bytes <= most) continue;
      largest = &other;
      most = other.used_bytes;
    }
    if (largest->used_bytes == 0) return false;
    DropOldest(*largest);
  }
  return true;
}

void ReplyCache::DropOldest(Share& share) {
  // The oldest have long left the processor's caches, but it is known which will be next.
  constexpr uint64_t kAhead = 8;
  if (share.oldest_number + 2 * kAhead < share.next_number) {
    Prefetch(share.EntryOf(share.oldest_number + 2 * kAhead));
    const Entry& soon = share.EntryOf(share.oldest_number + kAhead);
    if (soon.reply.payload != nullptr) Prefetch(*soon.reply.payload);
    index_.prefetch(soon.digest);
  }
  const size_t place = PlaceInBlock(share.oldest_number++);
  Entry& oldest = share.blocks.front()[place];
  used_bytes_ -= oldest.cost;
  share.used_bytes -= oldest.cost;
  index_.erase(oldest.digest);
  oldest.reply.payload.reset();
  if (place + 1 == kBlockEntries) share.blocks.pop_front();
}

const ReplyCache::Entry& ReplyCache::Share::EntryOf(uint64_t number) const {
  const size_t place = PlaceInBlock(oldest_number) + (number - oldest_number);
  return blocks[place / kBlockEntries][place % kBlockEntries];
}

ReplyCache::Reply ReplyCache::Entry::ToReply() const {
  Reply whole = reply;
  if (whole.payload == nullptr)
    whole.payload = Payload::Delivering(nullptr, nullptr, nullptr, delivered_to);
  return whole;
}

std::optional<ReplyCache::Reply> ReplyCache::Find(const Chain& chain, Epoch epoch,
                                                  std::string_view request_id) const {
  const auto found = index_.find(ReplyDigest(chain, epoch, request_id));
  if (found == index_.end()) return std::nullopt;
  const Entry& entry = *found->second;
  const bool same = entry.chain.share == chain.share && entry.chain.first == chain.first &&
                    entry.reply.epoch == epoch && entry.reply.request.request_id == request_id;
  return same ? std::optional(entry.ToReply()) : std::nullopt;
}

void ReplyCache::PrefetchFind(const Chain& chain, Epoch epoch, std::string_view request_id) const {
  index_.prefetch(ReplyDigest(chain, epoch, request_id));
}

std::vector<ReplyCache::Reply> ReplyCache::Latest(const Chain& chain, int64_t max_replies,
                                                  int64_t max_bytes) const {
  std::vector<Reply> replies;
  uint64_t number = chain.latest;
  while (number > 0 && number >= chain.share->oldest_number && std::ssize(replies) < max_replies) {
    const Entry& entry = chain.share->EntryOf(number);
    max_bytes -= entry.cost;
    if (max_bytes < 0) break;
    replies.push_back(entry.ToReply());
    number = entry.chain.latest;
  }
  std::ranges::reverse(replies);
  return replies;
}

}  // namespace rondo
