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
    WakeLocked();
  }

  // Ends the current or the next Wait.
  void Wake() {
    const std::lock_guard lock(mutex_);
    WakeLocked();
  }

  // Returns once there has been a Push or a Wake since the last TakeAll, or after `timeout`.
  void Wait(absl::Duration timeout) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout), [this] { return woken(); });
  }

  // Requires that `items` is empty. Swapping lets the two vectors keep their capacity.
  void TakeAll(std::vector<Item>& items) {
    if (!woken()) return;
    const std::lock_guard lock(mutex_);
    woken_.store(false, std::memory_order_relaxed);
    items.swap(items_);
  }

 private:
  bool woken() const { return woken_.load(std::memory_order_relaxed); }

  void WakeLocked() {
    if (!woken_.exchange(true, std::memory_order_relaxed)) changed_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Item> items_;
  std::atomic<bool> woken_ = false;  // Written under the mutex. Outside it, only a hint.
};

}  // namespace rondo
