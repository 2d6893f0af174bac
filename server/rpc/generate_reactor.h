// The Generate call.
#pragma once

#include "grpcpp/support/server_callback.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/call.h"
#include "server/rpc/parse.h"

namespace rondo {

// Enough for the longest prompt of any model in `catalog`.
MessageLimits GenerateLimits(const Limits& limits, const v1::ListModelsResponse& catalog);

// The reactor finishes its call only after the engine has ended the generation, even if the call is
// cancelled, and frees itself when gRPC is done with it.
grpc::ServerWriteReactor<v1::GenerateResponse>* StartGenerate(Call call,
                                                              const v1::ListModelsResponse& catalog,
                                                              const v1::GenerateRequest& request);

}  // namespace rondo
