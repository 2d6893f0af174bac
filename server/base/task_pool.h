#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"

namespace rondo {

// Threads for the work that would hold up the engine's thread, or one of gRPC's.
// Its queue needs no limit of its own: it holds at most a few tasks for each message in progress.
class TaskPool {
 public:
  using Task = absl::AnyInvocable<void() &&>;

  // One idle thread at a time spins for up to `spin_time` before it sleeps. That takes a core, and
  // spares a task the wait for a thread to wake.
  TaskPool(const char* thread_name, unsigned threads, std::chrono::microseconds spin_time = {});
  ~TaskPool();  // Runs the remaining tasks first.

  // From any thread. Tasks start in order, so a pool of one thread runs them in order.
  void Post(Task task);

  // Calls `job` once with each index below `count`, on this thread and on up to `helpers` of the
  // pool's. It waits only for calls that have begun, so a busy pool does not hold it up.
  void Share(size_t count, size_t helpers, absl::FunctionRef<void(size_t)> job);

  // Whether a task would start at once. Only a hint, since another may take the thread first.
  bool spinning() const { return spinning_; }

 private:
  Task Next();     // Null once it is time to stop.
  void WakeOne();  // Under the mutex.

  const std::chrono::microseconds spin_time_;
  std::mutex mutex_;
  // Each sleeping thread has its own. With several waiters, glibc 2.27 to 2.40 can lose a
  // notification (its bug 25847), which would stall the pool for good.
  std::deque<std::condition_variable*> sleepers_;
  std::deque<Task> tasks_;
  // Set by the thread that spins, and cleared to give it a task.
  std::atomic<bool> spinning_ = false;
  bool has_spinner_ = false;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace rondo
