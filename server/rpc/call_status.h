#pragma once

#include <optional>

#include "grpcpp/server_context.h"
#include "grpcpp/support/status.h"
#include "server/core/refusal.h"
#include "server/metrics/metrics.h"
#include "server/rpc/wire.h"
#include "spdlog/spdlog.h"

namespace rondo {

// The status that a call is about to finish with. A refusal is also counted, and named in the
// call's trailing metadata.
inline grpc::Status Conclude(grpc::CallbackServerContext& context, Metrics& metrics,
                             const std::optional<Refusal>& refusal) {
  if (!refusal) return grpc::Status::OK;
  context.AddTrailingMetadata("rondo-reason", v1::Reason_Name(ToWire(refusal->reason)));
  metrics.RecordRefusal(refusal->reason);
  spdlog::debug("refused a call ({}): {}", NameOf(refusal->reason), refusal->message);
  return {CodeOf(refusal->reason), refusal->message};
}

}  // namespace rondo
