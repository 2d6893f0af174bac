#pragma once

#include <cstdint>
#include <optional>

#include "absl/functional/any_invocable.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/base/refusal.h"
#include "server/core/request.h"
#include "server/rpc/refusal_report.h"

namespace rondo {

// One message of appends on its way to becoming a response, in any protocol and either form of
// call. Once submitted, it must last until it is ready.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // Consumes the request. A refusal here is of the message as a whole, and ends the call.
  virtual std::optional<Refusal> Prepare(grpc::ByteBuffer& bytes) = 0;

  // `on_ready` is called exactly once, when the response is complete, and never from within this
  // call. It must not block.
  virtual void Submit(absl::AnyInvocable<void() &&> on_ready) = 0;

  // Any time after Submit, on any thread. There is still a response.
  virtual void Cancel() = 0;

  virtual grpc::ByteBuffer& response() = 0;

  // What a unary call concludes with, once it is ready.
  virtual Answer verdict() const { return {}; }
  virtual Subject subject() const { return {}; }

  // The size of the inputs and outputs, after Prepare.
  virtual int64_t payload_bytes() const = 0;
};

}  // namespace rondo
