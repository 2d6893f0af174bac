#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <utility>

#include "absl/time/time.h"
#include "grpcpp/alarm.h"

namespace rondo {

// Bounds how long a reactor waits for its client, one read or write at a time. Each wait ends in
// exactly one of two ways: Stop returns true, or `on_stall` is called. That must finish the call.
class StallTimer {
 public:
  StallTimer(absl::Duration limit, std::function<void()> on_stall)
      : limit_(limit), on_stall_(std::move(on_stall)) {}

  // `start` begins the read or the write, after which the reactor may be gone at any moment.
  void Time(const auto& start) {
    const auto phase = phase_ = std::make_shared<std::atomic<Phase>>(Phase::kStarting);
    if (limit_ != absl::InfiniteDuration()) {
      alarm_ = std::make_unique<grpc::Alarm>();
      alarm_->Set(std::chrono::system_clock::now() + absl::ToChronoMilliseconds(limit_),
                  [phase, on_stall = on_stall_](bool expired) {
                    if (!expired || Change(*phase, Phase::kStarting, Phase::kOverdue)) return;
                    if (Change(*phase, Phase::kWaiting, Phase::kStalled)) on_stall();
                  });
    }
    start();
    if (Change(*phase, Phase::kStarting, Phase::kWaiting)) return;
    if (!Change(*phase, Phase::kOverdue, Phase::kStalled)) return;
    const std::function<void()> on_stall = on_stall_;  // The reactor may go while it runs.
    on_stall();
  }

  // Call it when the read or the write ends. If it is false, leave the call to `on_stall`.
  bool Stop() {
    if (phase_->exchange(Phase::kOver) == Phase::kStalled) return false;
    alarm_.reset();
    return true;
  }

 private:
  // A call must not finish while its read or write is starting. An alarm that rings then leaves
  // kOverdue, and the starting thread calls `on_stall`.
  enum class Phase { kStarting, kOverdue, kWaiting, kStalled, kOver };

  static bool Change(std::atomic<Phase>& phase, Phase from, Phase to) {
    return phase.compare_exchange_strong(from, to);
  }

  const absl::Duration limit_;
  const std::function<void()> on_stall_;
  std::shared_ptr<std::atomic<Phase>> phase_;  // Shared with the alarm, which may ring late.
  std::unique_ptr<grpc::Alarm> alarm_;
};

}  // namespace rondo
