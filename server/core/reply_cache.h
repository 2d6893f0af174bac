#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "server/core/payload.h"
#include "server/core/request.h"

namespace rondo {

// The outputs of the latest commits, for retries. The oldest leave first. A session is known by its
// first epoch, so the replies of one that has ended are never found again, and age out.
class ReplyCache {
 public:
  struct Reply {
    Epoch session{};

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
  void Add(Reply reply);

  // Null, or valid until the next Add.
  const Reply* Find(Epoch session, Epoch epoch, std::string_view request_id) const;

  int64_t used_bytes() const { return used_bytes_; }

 private:
  using Key = std::tuple<Epoch, Epoch, std::string_view>;  // Views a reply's own id.

  const int64_t capacity_bytes_;
  int64_t used_bytes_ = 0;
  std::deque<Reply> oldest_first_;
  absl::flat_hash_map<Key, const Reply*> index_;
};

}  // namespace rondo
