#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/time/time.h"
#include "grpcpp/support/byte_buffer.h"
#include "rondo/v1/rondo.pb.h"
#include "server/core/refusal.h"
#include "server/core/request.h"
#include "server/rpc/call.h"

namespace rondo {

// One AppendRequest on its way to becoming an AppendResponse, for either kind of call. Three
// threads have it in turn: the reactor's validates and stages, the engine's runs the appends, and
// one of the reply pool's builds the response. It must be owned by a shared_ptr.
class AppendExchange final : public AppendCall,
                             public std::enable_shared_from_this<AppendExchange> {
 public:
  explicit AppendExchange(const Call& call);
  ~AppendExchange() override;

  // Consumes the request. A refusal here is of the message as a whole, and
  // ends the exchange; one that concerns a single append becomes that append's result.
  std::optional<Refusal> Prepare(grpc::ByteBuffer& bytes);

  // Hands the appends to the engine together. `on_ready` is called exactly once, on a thread of the
  // reply pool, when the response is complete.
  void Submit(absl::AnyInvocable<void() &&> on_ready);

  // Any time after Submit, on any thread. There is still a response.
  void Cancel();

  grpc::ByteBuffer& response() { return response_; }

  // The size of the inputs and outputs, after Prepare.
  int64_t payload_bytes() const { return input_bytes_ + output_bytes_; }

 private:
  // Gives each acceptable append a payload, or else a refusal.
  void Stage(const v1::AppendRequest& request);

  void OnAnswered() override;
  void Respond();
  void WriteResult(const Append& append, const AppendOutcome& outcome, v1::AppendResult& result);

  const Model& ModelOf(const Append& append) const {
    return environment_.config.models[append.session.model];
  }

  int64_t OutputBytesOf(const Append& append) const {
    return OutputSizeOf(ModelOf(append).program, append.readout).For(append.tokens);
  }

  Environment& environment_;
  const std::string identity_;
  const absl::Time arrival_;
  int64_t input_bytes_ = 0;  // As they lie in staging memory, as do output_bytes_.
  int64_t output_bytes_ = 0;
  int64_t unsent_bytes_ = 0;  // Our part of the environment's.
  absl::AnyInvocable<void() &&> on_ready_;
  grpc::ByteBuffer response_;
};

}  // namespace rondo
