#pragma once

#include <pthread.h>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

#include "absl/time/time.h"

namespace rondo {

// Runs a task on a thread of its own, at once and then again and again until it is destroyed.
class Periodic {
 public:
  // `task` returns how long to pause before its next run.
  Periodic(const char* thread_name, std::function<absl::Duration()> task)
      : thread_([thread_name, task = std::move(task)](const std::stop_token& stop) {
          pthread_setname_np(pthread_self(), thread_name);
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any stopped;
          while (!stop.stop_requested()) {
            stopped.wait_for(lock, stop, absl::ToChronoNanoseconds(task()), [] { return false; });
          }
        }) {}

  // With the same finite pause each time.
  Periodic(const char* thread_name, absl::Duration pause, std::function<void()> task)
      : Periodic(thread_name, [pause, task = std::move(task)] {
          task();
          return pause;
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace rondo
