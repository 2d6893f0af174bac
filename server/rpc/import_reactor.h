#pragma once

#include "grpcpp/support/server_callback.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/call.h"

namespace rondo {

// The reactor has one step in progress at a time, so it needs no lock. It deletes itself at the
// end.
grpc::ServerReadReactor<grpc::ByteBuffer>* StartImport(Call call,
                                                       v1::ImportSessionResponse& response);

}  // namespace rondo
