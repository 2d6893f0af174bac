#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/core/payload.h"
#include "server/core/request.h"

namespace rondo {

// The outputs of the latest commits, for retries. To make room, the identity that holds the most
// loses its oldest, so a busy identity cannot push out a quiet one's. Replies are found through
// their session's Chain, so those of an ended session are never found again, and age out.
class ReplyCache {
  struct Share;

 public:
  // The numbers of a session's first and latest replies. An owner's replies count from 1.
  struct Chain {
    Share* share = nullptr;
    uint64_t first = 0;
    uint64_t latest = 0;
  };

  struct Reply {
    Epoch epoch{};  // The one that the request named, or the first if it opened the session.
    AppendSignature request;

    Answer answer;
    std::shared_ptr<Payload> payload;
  };

  explicit ReplyCache(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  // Requires that the cache does not have this reply. The reply is not stored if making room for it
  // would only cost identities that hold less.
  void Add(Chain& chain, const std::string& owner, Reply reply);

  std::optional<Reply> Find(const Chain& chain, Epoch epoch, std::string_view request_id) const;
  void PrefetchFind(const Chain& chain, Epoch epoch, std::string_view request_id) const;

  // As many of a session's latest replies as both limits allow, the oldest first.
  std::vector<Reply> Latest(const Chain& chain, int64_t max_replies, int64_t max_bytes) const;

  int64_t used_bytes() const { return used_bytes_; }

 private:
  struct Entry {
    Reply ToReply() const;

    uint64_t digest;
    int64_t cost;
    Chain chain;            // Its `latest` is the session's reply before this one.
    uint64_t delivered_to;  // Payload::place, for an output that went to shared memory.
    Reply reply;
  };

  // One owner's replies.
  struct Share {
    const Entry& EntryOf(uint64_t number) const;

    int64_t used_bytes = 0;
    std::deque<std::vector<Entry>> blocks;  // The oldest first.
    uint64_t oldest_number = 1;
    uint64_t next_number = 1;
  };

  // Returns whether `own` may now take so many more bytes.
  bool MakeRoom(Share& own, int64_t cost);
  void DropOldest(Share& share);

  const int64_t capacity_bytes_;
  int64_t used_bytes_ = 0;
  std::map<std::string, Share> shares_;  // By owner.
  // By digest, since most of the time here goes on cache misses. If two digests were ever equal,
  // one reply would only be lost early.
  absl::flat_hash_map<uint64_t, const Entry*> index_;
};

}  // namespace rondo
