#pragma once

#include <chrono>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/status.h"
#include "server/base/clock.h"
#include "server/base/refusal.h"
#include "server/core/request.h"
#include "server/rpc/environment.h"
#include "server/rpc/refusal_report.h"
#include "server/rpc/wire.h"

namespace rondo {

// A call, and who makes it. Its context lasts until its reactor is done.
struct Call {
  // On the scheduler's clock.
  absl::Time Deadline() const {
    // No deadline is a time point centuries away, which needs no special case.
    return MonotonicNow() + absl::FromChrono(context.deadline() - std::chrono::system_clock::now());
  }

  void Report(const Refusal& refusal) const {
    ReportRefusal(environment.metrics, identity, subject, refusal);
  }

  // The status that the call is about to finish with. A refusal is also reported.
  grpc::Status Conclude(const Answer& answer) const {
    if (answer.refusal) Report(*answer.refusal);
    return StatusFor(answer);
  }

  // Names a refusal in the trailing metadata, with the position and the epoch if the answer has
  // them.
  grpc::Status StatusFor(const Answer& answer) const {
    if (!answer.refusal) return grpc::Status::OK;
    const auto& [reason, message] = *answer.refusal;
    context.AddTrailingMetadata("rondo-reason", v1::Reason_Name(ToWire(reason)));
    if (answer.epoch != Epoch{}) {
      context.AddTrailingMetadata("rondo-position", absl::StrCat(answer.position));
      context.AddTrailingMetadata("rondo-epoch", absl::StrCat(answer.epoch));
    }
    return {CodeOf(reason), message};
  }

  Environment& environment;
  grpc::CallbackServerContext& context;
  std::string identity;
  Subject subject;
};

}  // namespace rondo
