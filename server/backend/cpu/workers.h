#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace hwy {
class ThreadPool;
}

namespace rondo {

// The host's cores. One thread at a time may use them.
class Workers {
 public:
  // So many threads, the caller among them. With 0, one for each core that the process may use.
  explicit Workers(int threads);
  ~Workers();

  int count() const { return static_cast<int>(scratch_.size()); }

  // Runs task(0) to task(tasks - 1), each with its core's own scratch memory, and waits for them.
  void ForEach(int64_t tasks, const std::function<void(int64_t, std::vector<float>&)>& task);

 private:
  std::unique_ptr<hwy::ThreadPool> threads_;
  std::vector<std::vector<float>> scratch_;
};

}  // namespace rondo
