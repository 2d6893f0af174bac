#include "server/fleet/peers.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include <atomic>
#include <chrono>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "rondo/v1/fleet.grpc.pb.h"
#include "server/base/clock.h"
#include "server/base/descriptor_limits.h"

namespace rondo {
namespace {

// A request names one ticket, and a released ticket stays released, so replaying a request or a
// response does no harm.
std::string Sign(std::string_view secret, std::string_view role,
                 const v1::ReleaseRequest& request) {
  std::string text(role);
  for (const std::string& part : {request.replica(), request.file(), request.ticket()}) {
    absl::StrAppend(&text, ":", part.size(), ":", part);
  }
  std::string signature(SHA256_DIGEST_LENGTH, '\0');
  HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
       reinterpret_cast<const unsigned char*>(text.data()), text.size(),
       reinterpret_cast<unsigned char*>(signature.data()), nullptr);
  return signature;
}

bool Matches(std::string_view given, std::string_view right) {
  return given.size() == right.size() &&
         CRYPTO_memcmp(given.data(), right.data(), right.size()) == 0;
}

}  // namespace

class Peers::Service final : public v1::PeerService::Service {
 public:
  Service(const Peers& peers, OnRelease on_release)
      : peers_(peers), on_release_(std::move(on_release)) {}

 private:
  grpc::Status Release(grpc::ServerContext* /*context*/, const v1::ReleaseRequest* request,
                       v1::ReleaseResponse* response) override {
    if (!Matches(request->signature(), Sign(peers_.secret_, "request", *request))) {
      return {grpc::StatusCode::UNAUTHENTICATED, "it has another --peer-secret"};
    }
    if (request->replica() != peers_.replica_) {
      return {grpc::StatusCode::NOT_FOUND, "another replica has its address"};
    }
    if (!on_release_(request->file(), request->ticket())) {
      return {grpc::StatusCode::ABORTED, "it has yet to finish the session's work and save it"};
    }
    response->set_signature(Sign(peers_.secret_, "response", *request));
    return grpc::Status::OK;
  }

  const Peers& peers_;
  const OnRelease on_release_;
};

struct Peers::Peer {
  std::unique_ptr<v1::PeerService::Stub> stub;
  std::atomic<int> calls = 0;
  std::atomic<bool> silent = false;
  absl::Time last_call;  // Under the mutex.
};

Peers::Peers(std::string replica, std::string secret)
    : replica_(std::move(replica)), secret_(std::move(secret)) {}

Peers::~Peers() = default;

absl::StatusOr<int> Peers::Listen(const std::string& address, OnRelease on_release) {
  service_ = std::make_unique<Service>(*this, std::move(on_release));
  grpc::ServerBuilder builder;
  builder.RegisterService(service_.get());
  builder.SetMaxReceiveMessageSize(4096);
  builder.SetResourceQuota(grpc::ResourceQuota("peers").SetMaxThreads(256));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 64);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS,
                             DescriptorLimits::OfProcess().peer_connections);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  int port = 0;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  server_ = builder.BuildAndStart();
  if (server_ != nullptr) return port;
  return absl::UnavailableError(
      absl::StrCat("cannot listen for peers on ", address,
                   ": the port is in use or not permitted, or the address is not this host's"));
}

void Peers::StopListening() {
  if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  server_.reset();
}

absl::Status Peers::Release(const std::string& replica, const std::string& address,
                            const std::string& file, const std::string& ticket) {
  v1::ReleaseRequest request;
  request.set_replica(replica);
  request.set_file(file);
  request.set_ticket(ticket);
  request.set_signature(Sign(secret_, "request", request));

  const std::shared_ptr<Peer> peer = PeerAt(replica, address);
  grpc::Status status(grpc::StatusCode::DEADLINE_EXCEEDED, "");
  v1::ReleaseResponse response;
  if (peer->calls++ == 0 || !peer->silent) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(3));
    status = peer->stub->Release(&context, request, &response);
    peer->silent = status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED;
  }
  --peer->calls;

  std::string cause = status.error_message();
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) cause = "it is silent";
  if (status.ok()) {
    if (Matches(response.signature(), Sign(secret_, "response", request))) return absl::OkStatus();
    cause = "its answer is not signed with the --peer-secret";
  }
  return absl::UnavailableError(absl::StrCat("replica ", replica, " owns it, and ", cause));
}

std::shared_ptr<Peers::Peer> Peers::PeerAt(const std::string& replica, const std::string& address) {
  const std::lock_guard lock(mutex_);
  const absl::Time now = MonotonicNow();
  if (const auto found = peers_.find(replica); found != peers_.end()) {
    found->second->last_call = now;
    return found->second;
  }
  // Every restart makes a new peer, so the old ones must go.
  absl::erase_if(peers_,
                 [&](const auto& old) { return now - old.second->last_call > absl::Minutes(5); });
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  const auto peer = std::make_shared<Peer>();
  peer->last_call = now;
  peer->stub = v1::PeerService::NewStub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  return peers_[replica] = peer;
}

}  // namespace rondo
