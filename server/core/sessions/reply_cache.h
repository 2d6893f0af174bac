#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/core/payload.h"
#include "server/core/request.h"

namespace rondo {

// The outputs of the latest commits, for retries. The oldest leave first. A session is known by its
// chain, so the replies of one that has ended are never found again, and age out.
class ReplyCache {
 public:
  // The numbers of a session's first and latest replies. Replies count from 1.
  struct Chain {
    uint64_t first = 0;
    uint64_t latest = 0;
  };

  struct Reply {
    // The request, as in an Append. One that opened the session counts as in its first epoch.
    Epoch epoch{};
    std::string request_id;
    Position position{};
    int64_t tokens = 0;
    bool draft = false;
    int64_t rewind = 0;
    Readout readout = Readout::kOutput;

    Answer answer;
    std::shared_ptr<Payload> payload;
  };

  explicit ReplyCache(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  // Requires that Find finds nothing for it. A reply larger than the whole cache is dropped.
  void Add(Chain& chain, Reply reply);

  std::optional<Reply> Find(const Chain& chain, Epoch epoch, std::string_view request_id) const;
  void PrefetchFind(const Chain& chain, Epoch epoch, std::string_view request_id) const;

  // As many of a session's latest as both limits allow, the oldest first.
  std::vector<Reply> Latest(const Chain& chain, int64_t max_replies, int64_t max_bytes) const;

  int64_t used_bytes() const { return used_bytes_; }

 private:
  struct Entry {
    Reply Whole() const;

    uint64_t digest;
    int64_t cost;
    Chain chain;              // Its `latest` is the session's reply before this one.
    std::byte* delivered_to;  // Stands for a payload that delivers, which is not kept.
    Reply reply;
  };

  void DropOldest();
  const Entry& EntryOf(uint64_t number) const;

  const int64_t capacity_bytes_;
  int64_t used_bytes_ = 0;
  std::deque<std::vector<Entry>> blocks_;  // The oldest first.
  uint64_t oldest_number_ = 1;
  uint64_t next_number_ = 1;
  // By digest, since most of the time here goes on cache misses. If two digests were ever equal,
  // one reply would only be lost early.
  absl::flat_hash_map<uint64_t, const Entry*> index_;
};

}  // namespace rondo
