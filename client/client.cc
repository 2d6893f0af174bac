#include "client/client.h"

#include <algorithm>
#include <future>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/connection.h"
#include "client/wire.h"
#include "google/protobuf/wrappers.pb.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/security/credentials.h"

namespace rondo::client {
namespace {

constexpr std::chrono::seconds kTimeToConnect{2};
constexpr std::chrono::milliseconds kHealthPollPeriod{20};

std::shared_ptr<grpc::Channel> MakeChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // The server bounds its replies.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Otherwise all Clients of a process would share one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Only this library knows what a lost attempt leaves in doubt, so it must see each one.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // The default pauses before reconnecting would outlast all our attempts.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

using Attempt = absl::FunctionRef<grpc::Status(grpc::ClientContext&)>;

absl::Status CallOnce(Deadline deadline, std::string_view session, Attempt attempt) {
  grpc::ClientContext context;
  context.set_deadline(deadline);
  Route(context, session);
  return StatusOf(attempt(context), context);
}

absl::Status Call(const RetryPolicy& policy, std::string_view session, Attempt attempt) {
  return Retry(policy, [&](Deadline deadline) { return CallOnce(deadline, session, attempt); });
}

std::vector<AppendResult> AppendOnce(Connection& connection, Deadline deadline,
                                     std::span<const SessionAppend> appends) {
  if (appends.empty()) return {};
  v1::AppendResponse response;
  const absl::Status status = CallOnce(deadline, SoleSession(appends), [&](auto& context) {
    return connection.stub.Append(&context, ToWire(appends), &response);
  });
  if (!status.ok()) return {appends.size(), {.status = status}};
  return FromWire(std::move(response), appends.size());
}

// The standard health call, with well-known types that have the wire form of its messages.
absl::Status CheckHealth(const Connection& connection, Deadline deadline) {
  using google::protobuf::Int32Value;
  using google::protobuf::StringValue;
  constexpr int kServing = 1;
  const StringValue whole_server;
  Int32Value health;
  ABSL_RETURN_IF_ERROR(CallOnce(deadline, /*session=*/"", [&](auto& context) {
    std::promise<grpc::Status> done;
    grpc::TemplatedGenericStub<StringValue, Int32Value>(connection.channel)
        .UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &whole_server, &health,
                   [&](grpc::Status status) { done.set_value(std::move(status)); });
    return done.get_future().get();
  }));
  if (health.value() == kServing) return absl::OkStatus();
  return absl::UnavailableError("the server's health is not SERVING");
}

}  // namespace

Client::Client(const std::string& address, RetryPolicy policy)
    : connection_(std::make_shared<Connection>(MakeChannel(address))), policy_(policy) {}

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
  v1::ListModelsResponse response;
  ABSL_RETURN_IF_ERROR(Call(policy_, /*session=*/"", [&](auto& context) {
    return connection_->stub.ListModels(&context, {}, &response);
  }));
  return FromWire(response);
}

std::vector<AppendResult> Client::Append(std::span<const SessionAppend> appends) const {
  std::vector<AppendResult> results;
  Retry(policy_, [&](Deadline deadline) {
    const auto send = [&](auto some) { return AppendOnce(*connection_, deadline, some); };
    if (results.empty()) {
      results = send(appends);
    } else {
      Resend(appends, results, send);
    }
    return FindTransient(results);
  }).IgnoreError();  // The results hold it.
  return results;
}

absl::StatusOr<SessionInfo> Client::Rewind(const SessionRewind& rewind) const {
  const v1::RewindRequest request = ToWire(rewind);
  v1::RewindResponse response;
  ABSL_RETURN_IF_ERROR(Call(policy_, rewind.session, [&](auto& context) {
    return connection_->stub.Rewind(&context, request, &response);
  }));
  return FromWire(response.session());
}

absl::StatusOr<SessionInfo> Client::GetSession(const std::string& model,
                                               const std::string& id) const {
  v1::GetSessionRequest request;
  request.set_model(model);
  request.set_session(id);
  v1::GetSessionResponse response;
  ABSL_RETURN_IF_ERROR(Call(policy_, id, [&](auto& context) {
    return connection_->stub.GetSession(&context, request, &response);
  }));
  return FromWire(response.session());
}

absl::Status Client::CloseSession(const std::string& model, const std::string& id,
                                  uint64_t epoch) const {
  v1::CloseSessionRequest request;
  request.set_model(model);
  request.set_session(id);
  request.set_epoch(epoch);
  v1::CloseSessionResponse response;
  return Call(policy_, id, [&](auto& context) {
    return connection_->stub.CloseSession(&context, request, &response);
  });
}

absl::StatusOr<Snapshot> Client::ExportSession(const std::string& model,
                                               const std::string& id) const {
  v1::ExportSessionRequest request;
  request.set_model(model);
  request.set_session(id);
  Snapshot snapshot;
  ABSL_RETURN_IF_ERROR(Call(policy_, id, [&](auto& context) {
    snapshot = {.state = {.name = "state", .dtype = DType::kFp32}};
    const auto reader = connection_->stub.ExportSession(&context, request);
    for (v1::ExportSessionResponse part; reader->Read(&part);) {
      if (part.has_header()) {
        snapshot.position = static_cast<int64_t>(part.header().position());
        snapshot.state.shape.assign(part.header().shape().begin(), part.header().shape().end());
      } else {
        snapshot.state.data += part.data();
      }
    }
    return reader->Finish();
  }));
  return snapshot;
}

absl::StatusOr<SessionInfo> Client::ImportSession(const std::string& model, const std::string& id,
                                                  const TensorView& state, int64_t position) const {
  if (state.dtype != DType::kFp32) {
    return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadTensor,
                   absl::StrCat("the state has dtype ", NameOf(state.dtype), ", not fp32"));
  }
  ABSL_ASSIGN_OR_RETURN(const ServerInfo server, ListModels());
  const size_t part_bytes = std::clamp<int64_t>(server.max_message_bytes / 2, 1, 1 << 20);

  v1::ImportSessionRequest first;
  v1::ImportSessionRequest::Header& header = *first.mutable_header();
  header.set_model(model);
  header.set_session(id);
  header.set_request_id(NewRequestId());
  header.mutable_state()->set_position(position);
  header.mutable_state()->mutable_shape()->Add(state.shape.begin(), state.shape.end());

  v1::ImportSessionResponse response;
  ABSL_RETURN_IF_ERROR(Call(policy_, id, [&](auto& context) {
    const auto writer = connection_->stub.ImportSession(&context, &response);
    bool open = writer->Write(first);
    v1::ImportSessionRequest part;
    for (size_t sent = 0; open && sent < state.data.size(); sent += part_bytes) {
      part.set_data(state.data.data() + sent, std::min(part_bytes, state.data.size() - sent));
      open = writer->Write(part);
    }
    writer->WritesDone();
    return writer->Finish();
  }));
  return FromWire(response.session());
}

}  // namespace rondo::client
