#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/time/time.h"

namespace rondo {

// Carries items from any threads to one. That thread may sleep on it, or poll it without a lock.
template <typename Item>
class Inbox {
 public:
  void Push(Item item) {
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    RingLocked();
  }

  // Ends the current or the next Wait.
  void Ring() {
    const std::lock_guard lock(mutex_);
    RingLocked();
  }

  // Returns once there has been a Push or a Ring since the last TakeAll, or after `timeout`.
  void Wait(absl::Duration timeout) {
    std::unique_lock lock(mutex_);
    bell_.wait_for(lock, absl::ToChronoNanoseconds(timeout), [this] { return rung(); });
  }

  // Requires that `items` is empty. Swapping lets the two vectors keep their capacity.
  void TakeAll(std::vector<Item>& items) {
    if (!rung()) return;
    const std::lock_guard lock(mutex_);
    rung_.store(false, std::memory_order_relaxed);
    items.swap(items_);
  }

 private:
  bool rung() const { return rung_.load(std::memory_order_relaxed); }

  void RingLocked() {
    if (!rung_.exchange(true, std::memory_order_relaxed)) bell_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable bell_;
  std::vector<Item> items_;
  std::atomic<bool> rung_ = false;  // Written under the mutex. Outside it, only a hint.
};

}  // namespace rondo
