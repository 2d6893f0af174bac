// The unary calls that ask the scheduler one thing and move no tensors. None can be cancelled. A
// response must last until the call's reactor is done, as gRPC's does.
#pragma once

#include "grpcpp/support/server_callback.h"
#include "rondo/v1/rondo.pb.h"
#include "server/rpc/call.h"

namespace rondo {

grpc::ServerUnaryReactor* StartGet(const Call& call, const v1::GetSessionRequest& request,
                                   v1::GetSessionResponse& response);
grpc::ServerUnaryReactor* StartList(const Call& call, const v1::ListSessionsRequest& request,
                                    v1::ListSessionsResponse& response);
grpc::ServerUnaryReactor* StartFork(const Call& call, const v1::ForkSessionRequest& request,
                                    v1::ForkSessionResponse& response);
grpc::ServerUnaryReactor* StartSave(const Call& call, const v1::SaveSessionRequest& request,
                                    v1::SaveSessionResponse& response);
grpc::ServerUnaryReactor* StartKeep(const Call& call, const v1::KeepSessionRequest& request,
                                    v1::KeepSessionResponse& response);
grpc::ServerUnaryReactor* StartClose(const Call& call, const v1::CloseSessionRequest& request,
                                     v1::CloseSessionResponse& response);

// `catalog` is the part of the response that never changes.
grpc::ServerUnaryReactor* StartListModels(const Call& call, const v1::ListModelsResponse& catalog,
                                          v1::ListModelsResponse& response);

}  // namespace rondo
