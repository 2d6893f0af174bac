// The Rewind call, which reaches the scheduler as an append of no tokens.
#pragma once

#include "grpcpp/support/server_callback.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/call.h"

namespace rondo {

// The reactor finishes its call only after the engine has answered, even if the call is cancelled,
// and frees itself when gRPC is done with it.
grpc::ServerUnaryReactor* StartRewind(const Call& call, const v1::RewindRequest& request,
                                      v1::RewindResponse& response);

}  // namespace rondo
