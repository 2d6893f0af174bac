#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace rondo {

// A parallel for loop over the host's cores. One thread at a time may use it.
//
// A decode step runs hundreds of loops, so idle threads spin briefly before they sleep. And unlike
// in the pools of Highway and OpenMP, a loop ends when its tasks have, not when every thread has
// checked in. So a thread whose core is busy with another process holds nobody up.
class Workers {
 public:
  using Task = std::function<void(int64_t index, std::vector<float>& scratch)>;

  // So many threads, the caller among them. With 0, one for each core that the process may use.
  explicit Workers(int threads);
  ~Workers();

  int count() const { return static_cast<int>(scratch_.size()); }

  // Runs task(0) to task(tasks - 1), each with its core's own scratch memory, and waits for them.
  void ForEach(int64_t tasks, const Task& task);

 private:
  static constexpr int kStop = -1;

  // Claims and runs tasks until none is left.
  void RunTasks(std::vector<float>& scratch);

  std::vector<std::vector<float>> scratch_;
  // A thread may read these two only while it has claimed a task that it has not finished.
  const Task* task_ = nullptr;
  int tasks_ = 0;
  alignas(64) std::atomic<int> unclaimed_ = 0;  // Or kStop.
  alignas(64) std::atomic<int> unfinished_ = 0;
  std::vector<std::jthread> threads_;  // Last, so that they end before anything that they use.
};

}  // namespace rondo
