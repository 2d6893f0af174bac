// One AppendStream call as it is on the wire: no positions kept, and no retries. See Pipeline.
#pragma once

#include <future>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/client.h"
#include "client/messages.h"

namespace rondo::client {

// Thread-safe. Responses are always read, so the caller must bound how far it sends ahead.
class AppendStream {
 public:
  explicit AppendStream(const Client& client);

  // Cancels whatever is unanswered.
  ~AppendStream();

  // Copies the appends into one message, and never blocks. The first message starts the call.
  std::future<std::vector<AppendResult>> Send(std::span<const SessionAppend> appends);

  // Ends the stream. Unanswered messages fail with `cause`.
  void Cancel(absl::Status cause);

  // Once this is true, every message fails.
  bool ended() const;

 private:
  class Reactor;

  std::unique_ptr<Reactor> reactor_;
};

}  // namespace rondo::client
