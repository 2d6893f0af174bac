#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "server/store/state_folder.h"

namespace rondo {

// Runs a folder's reads, writes and removals on threads of its own. Its members are thread-safe and
// never wait for the disk. It refuses nothing: the caller bounds what is outstanding.
//
// One session's operations run, and report, in the order of the calls. Among sessions reads go
// first, since a client is waiting. One sync of the folder serves all the changes that wait for it.
class DiskQueue {
 public:
  // Called once, on one of the threads, after the operation has let go of its `state`. Success
  // means that a write or a removal is durable. It must be quick, and may call the queue.
  using Done = absl::AnyInvocable<void(absl::Status) &&>;

  // The folder must outlive the queue.
  explicit DiskQueue(const StateFolder& folder, int threads = 8);

  // Finishes every operation first.
  ~DiskQueue();

  // See StateFolder. A write that fails in the sync may yet have replaced the file.
  void Write(SavedSession session, std::shared_ptr<const std::byte> state, Done done);
  void Remove(SessionName name, Done done);

  // Fails with DATA_LOSS unless the file is at `position`.
  void Read(SessionName name, uint64_t position, std::shared_ptr<std::byte> state, size_t bytes,
            Done done);

 private:
  struct Operation {
    SessionName name;
    bool changes_folder = false;
    absl::AnyInvocable<absl::Status() &&> run;
    Done done;
  };

  void Add(Operation operation);
  void Work();

  // These need the mutex. Those that take the lock release it while they work.
  void MakeReady(Operation operation);
  void RunNext(std::unique_lock<std::mutex>& lock);
  void SyncFolder(std::unique_lock<std::mutex>& lock);
  void Retire(const SessionName& name);

  const StateFolder& folder_;

  std::mutex mutex_;
  std::condition_variable changed_;
  // Has each session with an operation under way, and the operations that wait behind that one.
  absl::flat_hash_map<SessionName, std::list<Operation>> behind_;
  std::deque<Operation> reads_;
  std::deque<Operation> changes_;
  std::vector<Operation> unsynced_;
  bool syncing_ = false;
  bool stopping_ = false;

  std::vector<std::jthread> threads_;
};

}  // namespace rondo
