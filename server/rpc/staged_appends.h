#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "rondo/v1/rondo.pb.h"
#include "server/base/refusal.h"
#include "server/core/request.h"
#include "server/rpc/backlog.h"
#include "server/rpc/call.h"
#include "server/rpc/shared_tensors.h"

namespace rondo {

// The appends of one message. Up to three threads have them in turn: one checks and stages them,
// the engine's runs them, and one writes their results (see handoff.h). It must be owned by a
// shared_ptr, and need not be submitted.
class StagedAppends final : public AppendCall, public std::enable_shared_from_this<StagedAppends> {
 public:
  explicit StagedAppends(const Call& call);

  // A refusal here is of the message as a whole. One that concerns a single append becomes that
  // append's result. It modifies the request, which is not needed afterwards.
  std::optional<Refusal> Prepare(v1::AppendRequest& request);

  // Hands the appends to the engine together. `on_answered` is called exactly once, never from
  // within this call. It must not block, and must call WriteResults.
  void Submit(absl::AnyInvocable<void() &&> on_answered);

  // Any time after Submit, on any thread. There is still an answer.
  void Cancel();

  // An output that has gone to shared memory is left out. It counts commits and replays, but each
  // protocol counts its own refusals.
  void WriteResults(v1::AppendResponse& response,
                    absl::FunctionRef<void(size_t index, const Refusal&)> on_refusal);

  // Counts and logs the refusal of one append.
  void Report(size_t index, const Refusal& refusal) const;

  // The size of the inputs and outputs, after Prepare.
  int64_t payload_bytes() const { return input_bytes_ + output_bytes_; }

 private:
  // Both give each acceptable append a payload, or else a refusal.
  std::optional<Refusal> StageOnHost(const v1::AppendRequest& request);
  std::optional<Refusal> StageOnDevice();

  // Leases payload_bytes() of staging memory. It refuses if there is no room, or if the identity
  // has used up its share of that memory or of the queue. That refusal applies only to the appends
  // that are not retries.
  std::optional<Refusal> Allocate(Staging& staging, Lease& lease);

  void OnAnswered() override;
  std::optional<Refusal> WriteResult(size_t index, v1::AppendResult& result);
  std::optional<Refusal> Deliver(size_t index, v1::AppendResult& result);

  const Model& ModelOf(const Append& append) const {
    return environment_.config.models[append.session.model];
  }

  int64_t OutputBytesOf(const Append& append) const {
    return OutputSizeOf(ModelOf(append).program, append.readout).For(append.tokens);
  }

  Environment& environment_;
  const std::string identity_;
  const absl::Time arrival_;
  SharedTensors shared_;
  int64_t input_bytes_ = 0;  // As they lie in staging memory, as do output_bytes_.
  int64_t output_bytes_ = 0;
  Backlog::Part message_{environment_.backlog.messages};
  Backlog::Part unseen_{environment_.backlog.unseen_messages};
  Backlog::Part unanswered_appends_{environment_.backlog.unanswered_appends};
  Backlog::Part unsent_bytes_{environment_.backlog.unsent_bytes};
  FairShare::Claim queue_claim_{environment_.queue, identity_};
  FairShare::Claim staging_claim_{environment_.staging, identity_};
  FairShare::Claim reply_claim_{environment_.unread_replies, identity_};
  absl::AnyInvocable<void() &&> on_answered_;
};

}  // namespace rondo
