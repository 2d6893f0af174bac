// The Generate call, in any protocol.
#pragma once

#include <deque>
#include <memory>

#include "absl/functional/function_ref.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/server_callback.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/call.h"
#include "server/rpc/parse.h"

namespace rondo {

// Turns the native responses of a call's generations into its protocol's messages. One thread at a
// time uses it, and it is destroyed while the call's context is still valid.
class GenerationEncoder {
 public:
  virtual ~GenerationEncoder() = default;

  // Adds any number of messages for the next response of generation `index`.
  virtual void Encode(int index, const v1::GenerateResponse& response,
                      std::deque<grpc::ByteBuffer>& messages) = 0;
};

using GenerateWriter = grpc::ServerWriteReactor<grpc::ByteBuffer>;

// Enough for the longest prompt of any model in `catalog`.
MessageLimits GenerateLimits(const Limits& limits, const v1::ListModelsResponse& catalog);

// Runs `count` generations, at least one, on one stream. The first refusal cancels the others, and
// is the call's status. Each request need last only until the next is asked for.
//
// The reactor finishes its call only after the engine has ended every generation, even if the call
// is cancelled, and frees itself when gRPC is done with it.
GenerateWriter* StartGenerations(Call call, const v1::ListModelsResponse& catalog, int count,
                                 absl::FunctionRef<const v1::GenerateRequest&(int index)> request,
                                 std::unique_ptr<GenerationEncoder> encoder);

// The native call.
GenerateWriter* StartGenerate(Call call, const v1::ListModelsResponse& catalog,
                              const v1::GenerateRequest& request);

}  // namespace rondo
