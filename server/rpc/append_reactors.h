// The two forms of Append. A reactor deletes itself when gRPC is done with its call, and finishes
// the call only after the engine has answered, so the engine never outlives what it answers to.
#pragma once

#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/environment.h"

namespace rondo {

grpc::ServerUnaryReactor* StartAppend(Environment& environment,
                                      grpc::CallbackServerContext& context,
                                      const v1::AppendRequest& request,
                                      v1::AppendResponse& response);

// Starts append streams and knows which are open, since an idle one would otherwise hold up a
// stopping server. Thread-safe; it must outlive its streams.
class AppendStreams {
 public:
  using Reactor = grpc::ServerBidiReactor<v1::AppendRequest, v1::AppendResponse>;

  Reactor* Start(Environment& environment, grpc::CallbackServerContext& context);

  // Each open stream writes the responses that it owes, and ends with REASON_SHUTTING_DOWN.
  void EndAll();

 private:
  class Stream;

  std::mutex mutex_;  // Taken before a stream's own.
  absl::flat_hash_set<Stream*> open_;
};

}  // namespace rondo
