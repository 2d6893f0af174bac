// A connection to a Rondo server, with one method for each call. Most programs use it through
// Session and Pipeline, which keep track of positions.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/credentials.h"
#include "client/messages.h"
#include "client/model.h"
#include "client/retry.h"
#include "client/shared_memory.h"
#include "client/snapshot.h"

namespace rondo::client {

class Connection;

// Thread-safe. Copies share one TCP connection, which is made on first use and remade when it
// breaks. Calls block, and send the same request again after a transient failure.
class Client {
 public:
  // Plaintext, with no identity. `address` is HOST:PORT. The environment's HTTP proxy is ignored.
  explicit Client(const std::string& address, RetryPolicy policy = {});

  // Fails only if the credentials cannot be read.
  static absl::StatusOr<Client> Create(const std::string& address, const Credentials& credentials,
                                       RetryPolicy policy = {});

  const RetryPolicy& policy() const;

  // Succeeds as soon as the health service says SERVING. Asks at least once.
  absl::Status WaitUntilReady(std::chrono::milliseconds patience) const;

  absl::StatusOr<ServerInfo> ListModels() const;

  // Returns one result for each append. They go in one message, unless their shared rows have gaps.
  std::vector<AppendResult> Append(std::span<const SessionAppend> appends) const;

  // Returns the session as the rewind left it.
  absl::StatusOr<SessionInfo> Rewind(const SessionRewind& rewind) const;

  // Gives each token to `on_drawn` once, in order, however often the stream must be resumed. The
  // policy's limits start afresh whenever tokens arrive. Returning false cancels the call, with
  // Reason::kCancelled. After any failure the state may hold more tokens: see GetGeneration.
  // Without a session, a broken stream starts again, and fails unless it draws the same tokens.
  absl::Status Generate(const SessionGenerate& generate,
                        absl::FunctionRef<bool(const Drawn&)> on_drawn) const;

  absl::StatusOr<SessionInfo> GetSession(const std::string& model, const std::string& id) const;
  absl::StatusOr<LatestGeneration> GetGeneration(const std::string& model,
                                                 const std::string& id) const;

  // All of the caller's sessions of a model, or with an empty name of every model.
  absl::StatusOr<std::vector<SessionInfo>> ListSessions(const std::string& model = "") const;

  // Returns the child.
  absl::StatusOr<SessionInfo> ForkSession(const SessionFork& fork) const;

  // Returns once no crash can take the session back further. Unless `epoch` is 0, the session must
  // be in that epoch.
  absl::StatusOr<SessionInfo> SaveSession(const std::string& model, const std::string& id,
                                          uint64_t epoch) const;

  // Unless `epoch` is 0, these two act only on a session that is or has been in that epoch.
  absl::StatusOr<SessionInfo> KeepSession(const std::string& model, const std::string& id,
                                          uint64_t epoch, bool keep) const;
  absl::Status CloseSession(const std::string& model, const std::string& id, uint64_t epoch) const;

  absl::StatusOr<Snapshot> ExportSession(const std::string& model, const std::string& id) const;
  absl::StatusOr<SessionInfo> ImportSession(const std::string& model, const std::string& id,
                                            const Snapshot& snapshot) const;

  // These two hold only a message's worth of the file in memory. The export returns the snapshot's
  // position, and replaces an existing file atomically.
  absl::StatusOr<int64_t> ExportToFile(const std::string& model, const std::string& id,
                                       const std::filesystem::path& path) const;
  absl::StatusOr<SessionInfo> ImportFromFile(const std::string& model, const std::string& id,
                                             const std::filesystem::path& path) const;

  // The server must be on this host, and allow shared memory. It forgets regions when it stops.
  absl::Status RegisterRegion(const Region& region) const;
  absl::Status UnregisterRegion(const std::string& name) const;

 private:
  friend class AppendStream;

  explicit Client(std::shared_ptr<Connection> connection);

  std::shared_ptr<Connection> connection_;
};

}  // namespace rondo::client
