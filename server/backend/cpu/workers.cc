#include "server/backend/cpu/workers.h"

#include "hwy/contrib/thread_pool/thread_pool.h"

namespace rondo {

Workers::Workers(int threads)
    : threads_(std::make_unique<hwy::ThreadPool>(threads > 0 ? threads - 1
                                                             : hwy::ThreadPool::MaxThreads())),
      scratch_(threads_->NumWorkers()) {}

Workers::~Workers() = default;

void Workers::ForEach(int64_t tasks,
                      const std::function<void(int64_t, std::vector<float>&)>& task) {
  threads_->Run(0, tasks, [&](uint64_t index, size_t core) {
    task(static_cast<int64_t>(index), scratch_[core]);
  });
}

}  // namespace rondo
