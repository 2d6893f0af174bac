#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/core/payload.h"
#include "server/core/request.h"

namespace rondo {

// The outputs of the latest commits, for retries. The oldest leave first. A session is known by its
// trail, so the replies of one that has ended are never found again, and age out.
class ReplyCache {
 public:
  // The numbers of a session's first and latest replies. Replies count from 1.
  struct Trail {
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
  void Add(Trail& trail, Reply reply);

  // Null, or valid until the next Add.
  const Reply* Find(const Trail& trail, Epoch epoch, std::string_view request_id) const;

  // As many of a session's latest as both limits allow, the oldest first.
  std::vector<Reply> Latest(const Trail& trail, int64_t max_replies, int64_t max_bytes) const;

  int64_t used_bytes() const { return used_bytes_; }

 private:
  using Key = std::tuple<uint64_t, Epoch, std::string_view>;  // Views a reply's own id.

  struct Entry {
    Key key() const { return {trail.first, reply.epoch, reply.request_id}; }

    Trail trail;  // Its `latest` is the session's reply before this one.
    Reply reply;
  };

  const int64_t capacity_bytes_;
  int64_t used_bytes_ = 0;
  std::deque<Entry> oldest_first_;
  uint64_t oldest_number_ = 1;
  absl::flat_hash_map<Key, const Reply*> index_;
};

}  // namespace rondo
