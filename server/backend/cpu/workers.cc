#include "server/backend/cpu/workers.h"

#include <algorithm>
#include <chrono>

#include "hwy/cache_control.h"
#include "hwy/contrib/thread_pool/thread_pool.h"

namespace rondo {
namespace {

// Returns the first value of which `is_ready` holds.
int AwaitValue(const std::atomic<int>& counter, bool (*is_ready)(int)) {
  // Longer than the stages between two products of a decode.
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (true) {
    const int value = counter.load();
    if (is_ready(value)) return value;
    std::chrono::steady_clock::now() < end ? hwy::Pause() : counter.wait(value);
  }
}

}  // namespace

Workers::Workers(int threads)
    : scratch_(threads > 0 ? threads : 1 + hwy::ThreadPool::MaxThreads()) {
  for (int i = 1; i < count(); ++i) {
    threads_.emplace_back([this, &scratch = scratch_[i]] {
      while (AwaitValue(unclaimed_, [](int left) { return left != 0; }) != kStop) RunTasks(scratch);
    });
  }
}

Workers::~Workers() {
  unclaimed_ = kStop;
  unclaimed_.notify_all();
}

void Workers::ForEach(int64_t tasks, const Task& task) {
  if (tasks == 1) return task(0, scratch_.front());
  task_ = &task;
  unfinished_ = tasks_ = static_cast<int>(tasks);
  unclaimed_ = tasks_;
  unclaimed_.notify_all();
  RunTasks(scratch_.front());
  AwaitValue(unfinished_, [](int left) { return left == 0; });
}

void Workers::RunTasks(std::vector<float>& scratch) {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    // Consecutive tasks read memory in order. Claims shrink so that the threads end together.
    const int run = std::max(left / (4 * count()), 1);
    if (!unclaimed_.compare_exchange_weak(left, left - run)) continue;
    for (int i = 0; i < run; ++i) (*task_)(tasks_ - left + i, scratch);
    if (unfinished_.fetch_sub(run) == run) unfinished_.notify_one();
  }
}

}  // namespace rondo
