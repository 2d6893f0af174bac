#include "client/command/remote.h"

#include <chrono>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "client/command/bookmark.h"
#include "client/command/terminal.h"
#include "client/reason.h"

namespace rondo::command {

using client::Reason;

absl::StatusOr<client::Client> MakeClient(const Target& target) {
  return client::Client::Create(target.server, target.credentials, target.policy);
}

absl::StatusOr<client::ServerInfo> AwaitServer(const client::Client& client, const Target& target) {
  const auto deadline = std::chrono::steady_clock::now() + target.policy.timeout;
  for (bool told = false;; told = true) {
    absl::StatusOr<client::ServerInfo> server = client.ListModels();  // It tries for first_contact.
    // Only its text tells this from a wrong host or certificate, which waiting would not fix.
    const bool refused = absl::IsUnavailable(server.status()) &&
                         absl::StrContainsIgnoreCase(server.status().message(), "refused");
    const auto left = deadline - std::chrono::steady_clock::now();
    if (!refused || left <= target.policy.longest_pause) return server;
    if (!told) Tell("waiting for a server to start at %s", target.server);
  }
}

absl::StatusOr<Remote> Connect(const Target& target) {
  ABSL_ASSIGN_OR_RETURN(client::Client client, MakeClient(target));
  ABSL_ASSIGN_OR_RETURN(client::ServerInfo server, AwaitServer(client, target));
  ABSL_ASSIGN_OR_RETURN(client::ModelInfo model, client::FindModel(server, target.model));
  return Remote{std::move(client), std::move(server), std::move(model)};
}

absl::StatusOr<client::Session> Resume(const Remote& remote, const Target& target) {
  ABSL_ASSIGN_OR_RETURN(client::SessionInfo at,
                        remote.client.GetSession(remote.model.name, target.session));
  Bookmark(remote, target, target.session).Write();
  if (at.rolled_back) {
    Tell("the server crashed, and session '%s' fell back to its last save, at position %d",
         target.session, at.position);
  }
  at.position = target.position.value_or(at.position);
  return client::Session(remote.client, remote.model, target.session, at);
}

absl::StatusOr<client::Session> ResumeOrOpen(const Remote& remote, const Target& target) {
  absl::StatusOr<client::Session> session = Resume(remote, target);
  const Reason reason = client::ReasonOf(session.status());
  absl::Status loss;  // None if the id is new, or if somebody closed the session on purpose.
  if (reason == Reason::kSessionExpired || reason == Reason::kSessionLost) {
    loss = session.status();
  } else if (reason == Reason::kUnknownSession) {
    const auto why = Bookmark(remote, target, target.session).ExplainUnknown();
    if (why) loss = absl::NotFoundError(*why);
  } else if (reason != Reason::kSessionClosed) {
    return session;
  }
  if (target.position.value_or(0) != 0) return loss.ok() ? session.status() : loss;
  if (!loss.ok() && !target.reopen) return Annotate(loss, "--reopen starts it again from zeros");
  if (reason == Reason::kSessionLost) {  // Until it is closed, its id is refused.
    ABSL_RETURN_IF_ERROR(remote.client.CloseSession(remote.model.name, target.session, 0));
  }
  return client::Session(remote.client, remote.model, target.session);
}

}  // namespace rondo::command
