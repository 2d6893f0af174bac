#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "server/core/request.h"

namespace rondo::triton {

// Runs the requests of one call in order, one at a time for each session. The scheduler's own order
// is not enough: a sequence's start and end each take two scheduler calls, and a close overtakes
// queued appends.
//
// Thread-safe. It holds no more than the call's pending messages.
class SequenceQueue {
 public:
  using Begin = absl::AnyInvocable<void() &&>;

  // Calls `begin` now, or from the Finish of the session's previous request.
  void Take(const SessionKey& session, Begin begin) {
    std::unique_lock lock(mutex_);
    const auto [line, first] = waiting_.try_emplace(session);
    if (!first) return line->second.push_back(std::move(begin));
    lock.unlock();
    std::move(begin)();
  }

  // Once for each request that has begun.
  void Finish(const SessionKey& session) {
    std::unique_lock lock(mutex_);
    const auto line = waiting_.find(session);
    if (line->second.empty()) return waiting_.erase(line);
    Begin next = std::move(line->second.front());
    line->second.pop_front();
    lock.unlock();
    std::move(next)();
  }

  // For all the requests at once, so that none can slip through behind one that was cancelled.
  void Cancel() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }

 private:
  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;
  absl::flat_hash_map<SessionKey, std::deque<Begin>> waiting_;  // Behind one that has begun.
};

}  // namespace rondo::triton
