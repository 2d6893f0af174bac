#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

#include "absl/status/status.h"

namespace rondo::cuda {

// A thread that runs one task at a time. It stays between tasks, because a new thread's first call
// to CUDA would leave the GPU idle for a good part of a millisecond. The destructor waits for the
// task.
class Worker {
 public:
  using Task = std::packaged_task<absl::Status()>;

  // The task before must have ended.
  std::future<absl::Status> Start(Task task) {
    std::future<absl::Status> result = task.get_future();
    {
      const std::lock_guard lock(mutex_);
      task_ = std::move(task);
    }
    wake_.notify_one();
    return result;
  }

 private:
  // An empty task means stop.
  Task Take(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, stop, [this] { return task_.valid(); });
    return std::exchange(task_, {});
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  Task task_;
  std::jthread thread_{[this](const std::stop_token& stop) {
    for (Task task = Take(stop); task.valid(); task = Take(stop)) task();
  }};
};

}  // namespace rondo::cuda
