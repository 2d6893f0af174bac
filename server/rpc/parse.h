// From bytes to a request, within limits. gRPC would parse a message before the caller or any limit
// has been checked, and would report one that it cannot parse as the end of the stream.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/base/limits.h"
#include "server/base/refusal.h"

namespace rondo {

// Bounds on one request message. The defaults suit a call that carries no tensors or tokens.
struct MessageLimits {
  // The limits for a call that carries tensors or tokens.
  static MessageLimits Large(const Limits& limits) {
    return {.bytes = limits.max_message_bytes, .name = "max_message_bytes"};
  }

  int64_t bytes = 64 << 10;
  std::string_view name = "this method allows";  // What a refusal calls `bytes`.
  // An empty field takes two bytes on the wire and up to a hundred once parsed, so a limit on bytes
  // is not by itself a limit on memory. This counts fields at every depth, known or not, and each
  // byte of a packed list of 64-bit integers, such as a shape.
  int64_t fields = 1024;
};

std::optional<Refusal> CheckMessageSize(const MessageLimits& limits, const grpc::ByteBuffer& bytes);

// Consumes `bytes` if it succeeds. The request's cords then refer to gRPC's own buffers.
std::optional<Refusal> ParseRequest(const MessageLimits& limits, grpc::ByteBuffer& bytes,
                                    google::protobuf::Message& request);

}  // namespace rondo
