// Internal: the time limit of a call that may last as long as its data flows.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "grpcpp/client_context.h"
#include "grpcpp/support/status.h"

namespace rondo::client {

// Cancels the call, from a thread of its own, once it has not been fed for `timeout`.
class Watchdog {
 public:
  Watchdog(grpc::ClientContext& context, std::chrono::milliseconds timeout);

  void Feed() { fed_ = Clock::now(); }

  // The call's own status, unless the watchdog ended it.
  grpc::Status Explain(const grpc::Status& status) const;

 private:
  using Clock = std::chrono::steady_clock;

  std::atomic<Clock::time_point> fed_ = Clock::now();
  std::atomic<bool> fired_ = false;
  std::jthread thread_;  // Last, so that it stops first.
};

}  // namespace rondo::client
