// A connection to a Rondo server, with one method for each call. Most programs use it through
// Session and Pipeline, which keep track of positions.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/messages.h"
#include "client/model.h"
#include "client/retry.h"

namespace rondo::client {

struct Connection;

// Thread-safe. Copies share one TCP connection, which is made on first use and remade when it
// breaks. Calls block, and send the same request again after a transient failure.
class Client {
 public:
  // `address` is HOST:PORT. The environment's HTTP proxy is ignored.
  explicit Client(const std::string& address, RetryPolicy policy = {});

  const RetryPolicy& policy() const { return policy_; }

  // Succeeds as soon as the health service says SERVING. Asks at least once.
  absl::Status WaitUntilReady(std::chrono::milliseconds patience) const;

  absl::StatusOr<ServerInfo> ListModels() const;

  // Sends one message, and returns one result for each append.
  std::vector<AppendResult> Append(std::span<const SessionAppend> appends) const;

  // Returns the session as the rewind left it.
  absl::StatusOr<SessionInfo> Rewind(const SessionRewind& rewind) const;

  absl::StatusOr<SessionInfo> GetSession(const std::string& model, const std::string& id) const;

  // Unless `epoch` is 0, only a session that is or has been in that epoch is closed.
  absl::Status CloseSession(const std::string& model, const std::string& id, uint64_t epoch) const;

  absl::StatusOr<Snapshot> ExportSession(const std::string& model, const std::string& id) const;

  absl::StatusOr<SessionInfo> ImportSession(const std::string& model, const std::string& id,
                                            const TensorView& state, int64_t position) const;

 private:
  friend class AppendStream;

  std::shared_ptr<Connection> connection_;
  RetryPolicy policy_;
};

}  // namespace rondo::client
