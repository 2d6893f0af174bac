#include "tests/client/lossy_proxy.h"

#include <chrono>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "rondo/v1/rondo.grpc.pb.h"
#include "tests/e2e/harness/channel.h"
#include "tests/e2e/harness/process.h"

namespace rondo::test {
namespace {

using grpc::ClientContext;
using grpc::ServerContext;
using grpc::Status;
using Forward = absl::FunctionRef<Status(ClientContext*)>;

constexpr int kSlowSteps = 16;
constexpr std::chrono::milliseconds kSlowStep{100};

Status Relay(ServerContext& context, Fault fault, Forward forward) {
  if (fault == Fault::kLoseRequest) return {grpc::UNAVAILABLE, "request lost"};
  if (fault == Fault::kOverload) {
    context.AddTrailingMetadata("rondo-reason", "REASON_OVERLOADED");
    return {grpc::RESOURCE_EXHAUSTED, "overloaded"};
  }
  if (fault == Fault::kStopping) {
    context.AddTrailingMetadata("rondo-reason", "REASON_SHUTTING_DOWN");
    return {grpc::UNAVAILABLE, "stopping"};
  }
  ClientContext upstream;
  Status status = forward(&upstream);
  if (fault == Fault::kStall) Eventually([&] { return context.IsCancelled(); });
  if (fault == Fault::kExpire) return {grpc::DEADLINE_EXCEEDED, "deadline passed"};
  if (fault == Fault::kLoseStatus) return {grpc::UNKNOWN, "stream removed"};
  if (fault != Fault::kNone && fault != Fault::kSlow) return {grpc::UNAVAILABLE, "reply lost"};
  for (const auto& [key, value] : upstream.GetServerTrailingMetadata()) {
    context.AddTrailingMetadata({key.begin(), key.end()}, {value.begin(), value.end()});
  }
  return status;
}

// A fault that cuts the stream delivers the first response only once a second has come, which it
// drops. So the server is sure to be ahead of the client.
template <typename Response>
Status RelayResponses(Fault fault, ClientContext& upstream, grpc::ClientReader<Response>& reader,
                      grpc::ServerWriter<Response>& writer) {
  Response response;
  if (fault == Fault::kCut || fault == Fault::kStall || fault == Fault::kExpire) {
    const bool any = reader.Read(&response);
    Response held_back;
    reader.Read(&held_back);
    if (any) writer.Write(response);
    upstream.TryCancel();
  }
  while (reader.Read(&response)) {
    if (fault == Fault::kNone) writer.Write(response);
  }
  return reader.Finish();
}

Status Trickle(grpc::ClientReader<v1::ExportSessionResponse>& reader,
               grpc::ServerWriter<v1::ExportSessionResponse>& writer) {
  for (v1::ExportSessionResponse part; reader.Read(&part);) {
    const std::string data(part.data());
    const size_t size = data.size() / kSlowSteps + 1;
    for (size_t start = 0; start < data.size(); start += size) {
      std::this_thread::sleep_for(kSlowStep);
      part.set_data(data.substr(start, size));
      writer.Write(part);
    }
  }
  return reader.Finish();
}

}  // namespace

class LossyProxy::Service final : public v1::RondoService::Service {
 public:
  // With its narrow channel, the server cannot finish a generation that the proxy is about to cut.
  explicit Service(const std::string& server_address) : stub_(OpenNarrowChannel(server_address)) {
    int port = 0;
    listener_ = grpc::ServerBuilder()
                    .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                    .AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0)
                    .RegisterService(this)
                    .BuildAndStart();
    address_ = "127.0.0.1:" + std::to_string(port);
  }

  Status Append(ServerContext* context, const v1::AppendRequest* request,
                v1::AppendResponse* response) override {
    Record(*context, *request);
    const Fault fault = NextFault(*context);
    if (fault != Fault::kOverload) {
      return Relay(*context, fault, [&](auto* up) { return stub_.Append(up, *request, response); });
    }
    while (response->results_size() < request->appends_size()) {
      v1::Error& error = *response->add_results()->mutable_error();
      error.set_code(grpc::RESOURCE_EXHAUSTED);
      error.set_reason(v1::REASON_OVERLOADED);
    }
    return Status::OK;
  }

  Status AppendStream(
      ServerContext* context,
      grpc::ServerReaderWriter<v1::AppendResponse, v1::AppendRequest>* stream) override {
    for (v1::AppendRequest request; stream->Read(&request);) {
      v1::AppendResponse response;
      if (Status status = Append(context, &request, &response); !status.ok()) return status;
      stream->Write(response);
    }
    return Status::OK;
  }

  Status ImportSession(ServerContext* context, grpc::ServerReader<v1::ImportSessionRequest>* reader,
                       v1::ImportSessionResponse* response) override {
    return Relay(*context, NextFault(*context), [&](auto* up) {
      const auto writer = stub_.ImportSession(up, response);
      for (v1::ImportSessionRequest part; reader->Read(&part);) writer->Write(part);
      writer->WritesDone();
      return writer->Finish();
    });
  }

  Status ExportSession(ServerContext* context, const v1::ExportSessionRequest* request,
                       grpc::ServerWriter<v1::ExportSessionResponse>* writer) override {
    const Fault fault = NextFault(*context);
    return Relay(*context, fault, [&](auto* up) {
      const auto reader = stub_.ExportSession(up, *request);
      return fault == Fault::kSlow ? Trickle(*reader, *writer)
                                   : RelayResponses(fault, *up, *reader, *writer);
    });
  }

  Status Generate(ServerContext* context, const v1::GenerateRequest* request,
                  grpc::ServerWriter<v1::GenerateResponse>* writer) override {
    const Fault fault = NextFault(*context);
    return Relay(*context, fault, [&](auto* up) {
      return RelayResponses(fault, *up, *stub_.Generate(up, *request), *writer);
    });
  }

  Status ForkSession(ServerContext* context, const v1::ForkSessionRequest* request,
                     v1::ForkSessionResponse* response) override {
    return Relay(*context, NextFault(*context),
                 [&](auto* up) { return stub_.ForkSession(up, *request, response); });
  }

  Status CloseSession(ServerContext* context, const v1::CloseSessionRequest* request,
                      v1::CloseSessionResponse* response) override {
    return Relay(*context, NextFault(*context),
                 [&](auto* up) { return stub_.CloseSession(up, *request, response); });
  }

  Status GetSession(ServerContext* context, const v1::GetSessionRequest* request,
                    v1::GetSessionResponse* response) override {
    return Relay(*context, Fault::kNone,
                 [&](auto* up) { return stub_.GetSession(up, *request, response); });
  }

  Status ListModels(ServerContext* context, const v1::ListModelsRequest* request,
                    v1::ListModelsResponse* response) override {
    return Relay(*context, Fault::kNone,
                 [&](auto* up) { return stub_.ListModels(up, *request, response); });
  }

 private:
  friend class LossyProxy;

  Fault NextFault(const ServerContext& context) {
    const std::lock_guard lock(mutex_);
    deadlines_.push_back(context.deadline());
    if (faults_.empty()) return Fault::kNone;
    const Fault fault = faults_.front();
    faults_.pop_front();
    return fault;
  }

  void Record(const ServerContext& context, const v1::AppendRequest& request) {
    std::string route;
    for (const auto& [key, value] : context.client_metadata()) {
      if (key == "rondo-session") route.assign(value.begin(), value.end());
    }
    const std::lock_guard lock(mutex_);
    for (const v1::SessionAppend& append : request.appends()) {
      seen_.push_back(
          {route, append.request_id(), append.inputs().empty() ? 0 : append.inputs(0).shape(0)});
    }
  }

  v1::RondoService::Stub stub_;
  std::string address_;
  std::mutex mutex_;  // Guards the next three.
  std::deque<Fault> faults_;
  std::vector<Seen> seen_;
  std::vector<std::chrono::system_clock::time_point> deadlines_;
  std::unique_ptr<grpc::Server> listener_;  // Last, so that it stops first.
};

LossyProxy::LossyProxy(const std::string& server_address)
    : service_(std::make_unique<Service>(server_address)) {}

LossyProxy::~LossyProxy() = default;

const std::string& LossyProxy::address() const { return service_->address_; }

void LossyProxy::Plan(std::vector<Fault> faults) {
  const std::lock_guard lock(service_->mutex_);
  service_->faults_.assign(faults.begin(), faults.end());
}

std::vector<Seen> LossyProxy::TakeSeen() {
  const std::lock_guard lock(service_->mutex_);
  return std::exchange(service_->seen_, {});
}

std::vector<std::chrono::system_clock::time_point> LossyProxy::TakeDeadlines() {
  const std::lock_guard lock(service_->mutex_);
  return std::exchange(service_->deadlines_, {});
}

}  // namespace rondo::test
