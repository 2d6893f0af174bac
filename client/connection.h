// Internal: the gRPC side of a Client, and the metadata that goes with its calls.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/messages.h"
#include "client/retry.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/security/credentials.h"
#include "rondo/v1/rondo.grpc.pb.h"

namespace rondo::client {

// Thread-safe. In each method `session` is the one that the call is about, or empty.
class Connection {
 public:
  using Attempt = absl::FunctionRef<grpc::Status(grpc::ClientContext&)>;

  Connection(const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& transport,
             std::string token, RetryPolicy policy);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  v1::RondoService::Stub& stub() { return stub_; }
  const RetryPolicy& policy() const { return policy_; }

  void AddMetadata(grpc::ClientContext& context, std::string_view session) const;

  absl::Status CallOnce(Deadline deadline, std::string_view session, Attempt attempt);

  // These two repeat the attempt as the policy says.
  absl::Status Call(std::string_view session, Attempt attempt);
  absl::Status Retry(absl::FunctionRef<absl::Status(Deadline)> attempt, double effort = 0) const;

  // The server has answered, so from now on its absence may be a restart.
  void MarkReached() { reached_.store(true, std::memory_order_relaxed); }

 private:
  const std::shared_ptr<grpc::Channel> channel_;
  v1::RondoService::Stub stub_;
  const std::string token_;
  const RetryPolicy policy_;
  std::atomic<bool> reached_ = false;
};

// The id of the first append's session, or empty. Proxies route a message by this id, so sessions
// that are always sent together stay on one replica.
std::string FirstSession(std::span<const SessionAppend> appends);

// The status of a finished call, with the reason and the position from its trailing metadata.
absl::Status StatusOf(const grpc::Status& status, const grpc::ClientContext& context);

}  // namespace rondo::client
