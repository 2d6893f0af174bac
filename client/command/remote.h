// What every command starts from: a server, one of its models, and perhaps a session.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "client/client.h"
#include "client/session.h"

namespace rondo::command {

struct Target {
  std::string server = "127.0.0.1:50051";
  client::Credentials credentials;
  client::RetryPolicy policy;
  std::string model;  // May be empty if the server has only one.
  std::string session;
  std::optional<int64_t> position;  // Where the session must be.
  bool reopen = false;              // Whether a session that is gone may start again from zeros.
};

struct Remote {
  client::Client client;
  client::ServerInfo server;
  client::ModelInfo model;
};

absl::StatusOr<client::Client> MakeClient(const Target& target);

// These two wait for a server that is not listening yet, as while it loads weights.
absl::StatusOr<client::ServerInfo> AwaitServer(const client::Client& client, const Target& target);
absl::StatusOr<Remote> Connect(const Target& target);

// The target's session, which must be live.
absl::StatusOr<client::Session> Resume(const Remote& remote, const Target& target);

// Resumes the target's session, or starts one if its id is new or was closed. A session that has
// expired or been lost starts again only with `reopen`.
absl::StatusOr<client::Session> ResumeOrOpen(const Remote& remote, const Target& target);

absl::Status Annotate(const absl::Status& status, const auto&... pieces) {
  return {status.code(), absl::StrCat(status.message(), "; ", pieces...)};
}

}  // namespace rondo::command
