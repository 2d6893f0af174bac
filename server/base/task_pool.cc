#include "server/base/task_pool.h"

#include <pthread.h>

#include <algorithm>
#include <memory>
#include <utility>

namespace rondo {

TaskPool::TaskPool(const char* thread_name, unsigned threads, std::chrono::microseconds spin_time)
    : spin_time_(spin_time) {
  while (threads_.size() < threads) {
    threads_.emplace_back([this, thread_name] {
      pthread_setname_np(pthread_self(), thread_name);
      while (Task task = Next()) std::move(task)();
    });
  }
}

TaskPool::~TaskPool() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  spinning_ = false;
  while (!sleepers_.empty()) WakeOne();
}

void TaskPool::Post(Task task) {
  // Notifying under the lock keeps the pool alive: the task may be all that its owner waits for.
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  // Waking a thread is slow, so after the first the pool's own threads wake each other.
  if (tasks_.size() == 1 && !spinning_.exchange(false)) WakeOne();
}

void TaskPool::Share(size_t count, size_t helpers, absl::FunctionRef<void(size_t)> job) {
  struct Progress {
    std::atomic<size_t> taken = 0;
    std::atomic<size_t> done = 0;
  };
  // A helper that starts after this has returned finds every index taken, and never touches `job`.
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, job] {
    for (size_t index = 0; (index = progress->taken++) < count; ++progress->done) job(index);
  };
  for (size_t posted = 0; posted < std::min(helpers, threads_.size()); ++posted) Post(work);
  work();
  while (progress->done < count) std::this_thread::yield();  // Shorter than a sleep and a wake.
}

void TaskPool::WakeOne() {
  if (sleepers_.empty()) return;
  sleepers_.front()->notify_one();
  sleepers_.pop_front();
}

TaskPool::Task TaskPool::Next() {
  std::unique_lock lock(mutex_);
  if (tasks_.empty() && !stopping_ && !has_spinner_ && spin_time_.count() > 0) {
    spinning_ = has_spinner_ = true;
    lock.unlock();
    const auto end = std::chrono::steady_clock::now() + spin_time_;
    while (spinning_ && std::chrono::steady_clock::now() < end) std::this_thread::yield();
    lock.lock();
    spinning_ = has_spinner_ = false;
  }
  while (!stopping_ && tasks_.empty()) {
    std::condition_variable woken;
    sleepers_.push_back(&woken);
    woken.wait(lock);
    std::erase(sleepers_, &woken);  // It is still listed after a spurious wake-up.
  }
  if (tasks_.empty()) return nullptr;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  if (!tasks_.empty()) WakeOne();
  return task;
}

}  // namespace rondo
