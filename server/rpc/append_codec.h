// Append's messages to and from bytes.
#pragma once

#include <memory>
#include <optional>

#include "grpcpp/support/byte_buffer.h"
#include "rondo/v1/rondo.pb.h"
#include "server/base/limits.h"
#include "server/base/refusal.h"
#include "server/rpc/call.h"
#include "server/rpc/exchange.h"

namespace rondo {

// Consumes `bytes` if it succeeds. The request's tensors then refer to gRPC's own buffers.
std::optional<Refusal> Decode(const Limits& limits, grpc::ByteBuffer& bytes,
                              v1::AppendRequest& request);

// Large tensors are not copied.
grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message);

// From an AppendRequest to an AppendResponse.
std::shared_ptr<Exchange> MakeAppendExchange(const Call& call);

}  // namespace rondo
