#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "server/core/disk_job.h"
#include "server/store/state_folder.h"

namespace rondo {

// Runs a folder's jobs on threads of its own. Its members are thread-safe and never wait for the
// disk. It refuses nothing: the caller bounds what is outstanding.
//
// Reads go first, since a client is waiting. One sync of the folder serves all the changes that
// wait for it.
class DiskQueue {
 public:
  // Called once, on one of the threads, after the job has let go of its memory. It must be quick,
  // and may call the queue.
  using Done = absl::AnyInvocable<void(absl::Status) &&>;

  // The folder must outlive the queue.
  explicit DiskQueue(const StateFolder& folder, int threads = 8);

  // Finishes every job first.
  ~DiskQueue();

  // No other job about the same session may be outstanding.
  void Start(DiskJob job, Done done);

 private:
  struct Entry {
    DiskJob job;
    Done done;
  };

  void Work();

  // These need the lock, and release it while they work.
  void RunNext(std::unique_lock<std::mutex>& lock);
  void SyncChanges(std::unique_lock<std::mutex>& lock);

  const StateFolder& folder_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> reads_;
  std::deque<Entry> changes_;
  std::vector<Done> unsynced_;
  int64_t outstanding_ = 0;
  bool syncing_ = false;
  bool stopping_ = false;

  std::vector<std::jthread> threads_;
};

}  // namespace rondo
