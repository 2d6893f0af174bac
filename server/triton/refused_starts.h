#pragma once

#include <cstddef>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "server/core/request.h"

namespace rondo::triton {

// The ids whose latest start was refused because a native session has them. A stock client sends
// the rest of its sequence regardless, which would append to that session and then close it.
// Thread-safe.
class RefusedStarts {
 public:
  void Set(const SessionKey& session, bool refused) {
    const std::lock_guard lock(mutex_);
    sessions_.erase(session);
    if (!refused) return;
    if (sessions_.size() == kCapacity) sessions_.erase(sessions_.begin());
    sessions_.insert(session);
  }

  bool Contains(const SessionKey& session) const {
    const std::lock_guard lock(mutex_);
    return sessions_.contains(session);
  }

 private:
  static constexpr size_t kCapacity = 1 << 16;

  mutable std::mutex mutex_;
  absl::flat_hash_set<SessionKey> sessions_;
};

}  // namespace rondo::triton
