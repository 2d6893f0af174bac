// Internal: the rules that give each request of a Session its epoch, position and id. No I/O.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/messages.h"

namespace rondo::client {

// Thread-safe. A sender is a call or a pipeline, identified by an address. Only one at a time, the
// holder, may advance the session, since two would interleave their tokens or settle out of order.
class Sequencer {
 public:
  Sequencer(std::string model, std::string id, const SessionInfo& at);

  uint64_t epoch() const;
  int64_t position() const;
  bool awaits_epoch() const;  // An open or a rewind in flight will set the epoch.

  // Fails if another sender holds the session, as waiting could deadlock. One sender's holds nest.
  absl::Status Hold(const void* sender);
  void Release();

  // For the holder. The same content in the same place gets the same id, and nothing else does.
  std::string NextRequestId(size_t content) const;

  // For the holder. Prepare addresses an append that has only its tokens, whose hash is `content`.
  // Every prepared append must be settled, in order.
  void Prepare(SessionAppend& append, size_t content);
  void Settle(const SessionAppend& append, const AppendResult& result);

  // For the holder. The server has reported that its generation reached this position.
  void Confirm(int64_t position);

  bool IsOwnRequest(const std::string& request_id) const;

  // A new request, or the same one again if a fork to this child at this position got no answer. A
  // request goes to one caller at a time, so no two callers get the same child. Fails while the
  // session is held.
  absl::StatusOr<SessionFork> PrepareFork(const std::string& child);
  void LeaveInDoubt(SessionFork fork);

 private:
  struct Cursor {
    int64_t position = 0;
    int64_t appends = 0;  // Tells apart appends at one position.
    bool awaits_epoch = false;
  };

  absl::Status InUse() const;

  const std::string model_;
  const std::string id_;
  const std::string request_prefix_ = NewRequestId();

  mutable std::mutex mutex_;  // Guards the rest. It is never held during a wait.
  const void* holder_ = nullptr;
  int64_t holds_ = 0;
  uint64_t epoch_;
  Cursor confirmed_;
  Cursor next_;  // Past the unsettled appends.
  int64_t unsettled_ = 0;
  std::vector<SessionFork> forks_in_doubt_;
};

}  // namespace rondo::client
