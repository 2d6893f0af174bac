#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "server/core/refusal.h"
#include "server/core/request.h"

namespace rondo {

// Remembers how the latest sessions ended, and which requests had created them. A request that
// opens a session names no epoch, so this memory is what stops its late duplicate.
class Tombstones {
 public:
  explicit Tombstones(int64_t capacity) : capacity_(capacity) {}

  // Forgets the oldest if it is full. Requires that FindOpenedBy finds nothing for these arguments.
  void Add(const SessionKey& key, const std::string& opening_request, Reason why);

  // Why the latest session with this key ended.
  std::optional<Reason> FindLatest(const SessionKey& key) const;

  // Why the session that this request created ended, even if the key has been used again since.
  std::optional<Reason> FindOpenedBy(const SessionKey& key, const std::string& request_id) const;

 private:
  using Opening = std::pair<SessionKey, std::string>;

  struct Latest {
    Reason why;
    int64_t remembered = 0;  // Sessions with this key.
  };

  const size_t capacity_;
  std::deque<Opening> oldest_first_;
  absl::flat_hash_map<Opening, Reason> by_opening_;
  absl::flat_hash_map<SessionKey, Latest> by_key_;
};

}  // namespace rondo
