#include "client/command/remote.h"

#include <iostream>
#include <utility>

#include "absl/status/status_macros.h"
#include "client/reason.h"

namespace rondo::command {

using client::Reason;

absl::StatusOr<client::Client> MakeClient(const Target& target) {
  return client::Client::Create(target.server, target.credentials, target.policy);
}

absl::StatusOr<Remote> Connect(const Target& target) {
  ABSL_ASSIGN_OR_RETURN(client::Client client, MakeClient(target));
  ABSL_ASSIGN_OR_RETURN(client::ServerInfo server, client.ListModels());
  ABSL_ASSIGN_OR_RETURN(client::ModelInfo model, client::FindModel(server, target.model));
  return Remote{std::move(client), std::move(server), std::move(model)};
}

absl::StatusOr<client::Session> Resume(const Remote& remote, const Target& target) {
  ABSL_ASSIGN_OR_RETURN(client::SessionInfo at,
                        remote.client.GetSession(remote.model.name, target.session));
  if (at.rolled_back) {
    std::cerr << "rondo: the server crashed, and session '" << target.session
              << "' fell back to its last save, at position " << at.position << "\n";
  }
  at.position = target.position.value_or(at.position);
  return client::Session(remote.client, remote.model, target.session, at);
}

absl::StatusOr<client::Session> ResumeOrOpen(const Remote& remote, const Target& target) {
  absl::StatusOr<client::Session> session = Resume(remote, target);
  const Reason reason = client::ReasonOf(session.status());
  if (reason == Reason::kSessionExpired && !target.reopen) {
    return Annotate(session.status(), "--reopen starts it again from zeros");
  }
  const bool gone = reason == Reason::kUnknownSession || reason == Reason::kSessionClosed ||
                    reason == Reason::kSessionExpired;
  if (!gone || target.position.value_or(0) != 0) return session;
  return client::Session(remote.client, remote.model, target.session);
}

}  // namespace rondo::command
