// The two forms of Append. A reactor finishes its call only after the engine has answered, even if
// the call is cancelled, and deletes itself when gRPC is done with it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/server_callback.h"
#include "server/rpc/append_codec.h"
#include "server/rpc/call.h"
#include "server/rpc/exchange.h"

namespace rondo {

using MakeExchange = std::function<std::shared_ptr<Exchange>(const Call& call)>;

grpc::ServerUnaryReactor* StartAppend(const Call& call, const grpc::ByteBuffer& request,
                                      grpc::ByteBuffer& response,
                                      const MakeExchange& make = MakeAppendExchange);

// Starts append streams and knows which are open, since an idle one would otherwise hold up a
// stopping server. Thread-safe; it must outlive its streams.
class AppendStreams {
 public:
  using Reactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

  Reactor* Start(Call call, MakeExchange make = MakeAppendExchange);

  // Each open stream writes the responses that it owes, and ends with REASON_SHUTTING_DOWN.
  void EndAll();

 private:
  class Stream;

  std::mutex mutex_;  // Taken before a stream's own.
  absl::flat_hash_set<Stream*> open_;
};

}  // namespace rondo
