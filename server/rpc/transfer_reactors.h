// Export and import. Each holds one state in transfer memory for as long as its call lasts. A
// reactor has one step in progress at a time, so it needs no lock, and deletes itself at the end.
#pragma once

#include "grpcpp/support/server_callback.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/call.h"

namespace rondo {

grpc::ServerWriteReactor<v1::ExportSessionResponse>* StartExport(
    Call call, const v1::ExportSessionRequest& request);

grpc::ServerReadReactor<v1::ImportSessionRequest>* StartImport(Call call,
                                                               v1::ImportSessionResponse& response);

}  // namespace rondo
