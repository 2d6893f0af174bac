// Appends on a stream, without waiting for one result before sending the next.
#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <future>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "client/append_stream.h"
#include "client/client.h"
#include "client/messages.h"
#include "client/session.h"

namespace rondo::client {

// Retries as the client's policy says, and replaces a broken stream. When an append fails for good,
// those sent behind it for the same session fail too, and the next Send goes on from the session's
// position. A message that is refused as a whole fails all that were sent behind it.
//
// Calls from several threads take turns. Until Receive has returned a message's results, its
// sessions and input data must stay in place. While it is in flight, other calls that would move
// those sessions are refused.
class Pipeline {
 public:
  explicit Pipeline(Client client);

  // Cancels the messages not yet received, which leaves them in doubt.
  ~Pipeline();

  // Sends one message. It waits only for an append that is opening or rewinding one of these
  // sessions, whose result gives the epoch. `shared` is as in AppendAll, and counts as input data.
  void Send(std::span<const Step> steps, const SharedBatch* shared = nullptr);

  // Waits for the results of the oldest message. With none pending, gives one refusal.
  std::vector<AppendResult> Receive();

  // Messages sent and not yet received.
  size_t pending() const;

 private:
  struct Message {
    std::vector<Session*> sessions;  // None if the message was refused unsent.
    std::vector<SessionAppend> appends;
    std::chrono::steady_clock::time_point deadline;
    std::future<std::vector<AppendResult>> results;
  };

  std::vector<AppendResult> AwaitOldest();
  void SettleOldest(std::vector<AppendResult> results);

  // Settles at least the oldest message in flight.
  void Advance();

  const Client client_;
  mutable std::mutex mutex_;  // Guards the rest.
  std::optional<AppendStream> stream_;
  std::deque<Message> in_flight_;
  std::deque<std::vector<AppendResult>> settled_;
};

}  // namespace rondo::client
