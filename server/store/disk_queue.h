#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "server/base/task_pool.h"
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

  // The folder must outlive the queue, whose destructor finishes every job.
  explicit DiskQueue(const StateFolder& folder, int threads = 8);

  // No other job about the same session may be outstanding.
  void Start(DiskJob job, Done done);

 private:
  struct Entry {
    DiskJob job;
    Done done;
  };

  // Runs the most urgent job. Start posts it once for each job.
  void RunNext();
  // Has `done` called after a sync that starts later than now.
  void SyncThen(Done done);

  const StateFolder& folder_;

  std::mutex mutex_;

  std::deque<Entry> reads_;
  std::deque<Entry> changes_;
  std::vector<Done> unsynced_;
  bool syncing_ = false;

  TaskPool pool_;  // Last, so that its tasks end before what they use.
};

}  // namespace rondo
