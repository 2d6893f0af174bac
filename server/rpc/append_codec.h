// Append's messages to and from bytes. gRPC could do this, but it would parse a message before any
// limit has been checked, and would report one that it cannot parse as the end of the stream.
#pragma once

#include <optional>

#include "grpcpp/support/byte_buffer.h"
#include "rondo/v1/rondo.pb.h"
#include "server/core/limits.h"
#include "server/core/refusal.h"

namespace rondo {

// Consumes `bytes` if it succeeds.
std::optional<Refusal> Decode(const Limits& limits, grpc::ByteBuffer& bytes,
                              v1::AppendRequest& request);

grpc::ByteBuffer Encode(const v1::AppendResponse& response);

}  // namespace rondo
