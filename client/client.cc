// The calls that have one request and one response.
#include "client/client.h"

#include <algorithm>
#include <future>
#include <iterator>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "client/connection.h"
#include "client/reason.h"
#include "client/wire.h"
#include "google/protobuf/wrappers.pb.h"
#include "grpcpp/generic/generic_stub.h"

namespace rondo::client {
namespace {

using Stub = v1::RondoService::Stub;

constexpr std::chrono::seconds kTimeToConnect{2};
constexpr std::chrono::milliseconds kHealthPollPeriod{20};

template <typename Request, typename Response>
absl::StatusOr<Response> Call(Connection& connection,
                              grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                           Response*),
                              const Request& request) {
  std::string_view session;
  if constexpr (requires { request.session(); }) session = request.session();
  Response response;
  ABSL_RETURN_IF_ERROR(connection.Call(session, [&](grpc::ClientContext& context) {
    return (connection.stub().*method)(&context, request, &response);
  }));
  return response;
}

template <typename Response>
absl::StatusOr<SessionInfo> SessionIn(const absl::StatusOr<Response>& response) {
  ABSL_RETURN_IF_ERROR(response.status());
  return FromWire(response->session());
}

std::vector<AppendResult> SendMessage(Connection& connection, Deadline deadline,
                                      std::span<const SessionAppend> appends) {
  if (absl::Status status = CheckShared(appends); !status.ok()) {
    return {appends.size(), {.status = status}};
  }
  v1::AppendResponse response;
  const absl::Status status =
      connection.CallOnce(deadline, FirstSession(appends), [&](auto& context) {
        return connection.stub().Append(&context, ToWire(appends), &response);
      });
  if (!status.ok()) return {appends.size(), {.status = status}};
  return FromWire(std::move(response), appends.size());
}

// A retry of only some appends leaves gaps between their shared rows, which no message can have.
std::vector<AppendResult> AppendOnce(Connection& connection, Deadline deadline,
                                     std::span<const SessionAppend> appends) {
  std::vector<AppendResult> results;
  while (!appends.empty()) {
    const size_t count = CountAdjacent(appends);
    std::ranges::move(SendMessage(connection, deadline, appends.first(count)),
                      std::back_inserter(results));
    appends = appends.subspan(count);
  }
  return results;
}

// The standard health call, with well-known types that have the wire form of its messages.
absl::Status CheckHealth(Connection& connection, Deadline deadline) {
  using google::protobuf::Int32Value;
  using google::protobuf::StringValue;
  constexpr int kServing = 1;
  const StringValue whole_server;
  Int32Value health;
  ABSL_RETURN_IF_ERROR(connection.CallOnce(deadline, /*session=*/"", [&](auto& context) {
    std::promise<grpc::Status> done;
    grpc::TemplatedGenericStub<StringValue, Int32Value>(connection.channel())
        .UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &whole_server, &health,
                   [&](grpc::Status status) { done.set_value(std::move(status)); });
    return done.get_future().get();
  }));
  if (health.value() == kServing) return absl::OkStatus();
  return absl::UnavailableError("the server's health is not SERVING");
}

}  // namespace

const RetryPolicy& Client::policy() const { return connection_->policy(); }

absl::Status Client::WaitUntilReady(std::chrono::milliseconds patience) const {
  const Deadline end = Deadline::clock::now() + patience;
  while (true) {
    absl::Status health =
        CheckHealth(*connection_, std::max(end, Deadline::clock::now() + kTimeToConnect));
    if (!absl::IsUnavailable(health) || Deadline::clock::now() >= end) return health;
    std::this_thread::sleep_for(kHealthPollPeriod);
  }
}

absl::StatusOr<ServerInfo> Client::ListModels() const {
  ABSL_ASSIGN_OR_RETURN(const v1::ListModelsResponse response,
                        Call(*connection_, &Stub::ListModels, {}));
  return FromWire(response);
}

std::vector<AppendResult> Client::Append(std::span<const SessionAppend> appends) const {
  std::vector<AppendResult> results;
  const auto attempt = [&](Deadline deadline) {
    absl::Status stopping;  // Retry must see this even if the results keep an earlier status.
    const auto send = [&](auto some) {
      std::vector<AppendResult> answers = AppendOnce(*connection_, deadline, some);
      for (const AppendResult& answer : answers) {
        if (ReasonOf(answer.status) == Reason::kShuttingDown) stopping = answer.status;
      }
      return answers;
    };
    if (results.empty()) {
      results = send(appends);
    } else {
      Resend(appends, results, send);
    }
    return stopping.ok() ? FindTransient(results) : stopping;
  };
  connection_->Retry(attempt, TotalEffort(appends)).IgnoreError();  // The results hold it.
  return results;
}

absl::StatusOr<SessionInfo> Client::Rewind(const SessionRewind& rewind) const {
  return SessionIn(Call(*connection_, &Stub::Rewind, ToWire(rewind)));
}

absl::StatusOr<SessionInfo> Client::GetSession(const std::string& model,
                                               const std::string& id) const {
  return SessionIn(Call(*connection_, &Stub::GetSession, About<v1::GetSessionRequest>(model, id)));
}

absl::StatusOr<LatestGeneration> Client::GetGeneration(const std::string& model,
                                                       const std::string& id) const {
  auto request = About<v1::GetSessionRequest>(model, id);
  request.set_with_generation(true);
  ABSL_ASSIGN_OR_RETURN(const v1::GetSessionResponse response,
                        Call(*connection_, &Stub::GetSession, request));
  return FromWire(response);
}

absl::StatusOr<std::vector<SessionInfo>> Client::ListSessions(const std::string& model) const {
  v1::ListSessionsRequest request;
  request.set_model(model);
  std::vector<SessionInfo> sessions;
  do {
    ABSL_ASSIGN_OR_RETURN(const v1::ListSessionsResponse page,
                          Call(*connection_, &Stub::ListSessions, request));
    for (const v1::Session& session : page.sessions()) sessions.push_back(FromWire(session));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return sessions;
}

absl::StatusOr<SessionInfo> Client::ForkSession(const SessionFork& fork) const {
  return SessionIn(Call(*connection_, &Stub::ForkSession, ToWire(fork)));
}

absl::StatusOr<SessionInfo> Client::SaveSession(const std::string& model, const std::string& id,
                                                uint64_t epoch) const {
  auto request = About<v1::SaveSessionRequest>(model, id);
  request.set_epoch(epoch);
  return SessionIn(Call(*connection_, &Stub::SaveSession, request));
}

absl::StatusOr<SessionInfo> Client::KeepSession(const std::string& model, const std::string& id,
                                                uint64_t epoch, bool keep) const {
  auto request = About<v1::KeepSessionRequest>(model, id);
  request.set_epoch(epoch);
  request.set_keep(keep);
  return SessionIn(Call(*connection_, &Stub::KeepSession, request));
}

absl::Status Client::CloseSession(const std::string& model, const std::string& id,
                                  uint64_t epoch) const {
  auto request = About<v1::CloseSessionRequest>(model, id);
  request.set_epoch(epoch);
  return Call(*connection_, &Stub::CloseSession, request).status();
}

absl::Status Client::RegisterRegion(const Region& region) const {
  return Call(*connection_, &Stub::RegisterRegion, ToWire(region)).status();
}

absl::Status Client::UnregisterRegion(const std::string& name) const {
  v1::UnregisterRegionRequest request;
  request.set_name(name);
  return Call(*connection_, &Stub::UnregisterRegion, request).status();
}

}  // namespace rondo::client
