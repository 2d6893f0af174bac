#include "server/rpc/write_watchdog.h"

#include <algorithm>
#include <vector>

#include "grpc/grpc.h"
#include "server/base/clock.h"
#include "server/rpc/call.h"

namespace rondo {

WriteWatchdog::Watch::Watch(const Call& call) : call_(call), watchdog_(call.environment.watchdog) {
  const std::lock_guard lock(watchdog_.mutex_);
  watchdog_.watches_.insert(this);
}

WriteWatchdog::Watch::~Watch() {
  const std::lock_guard lock(watchdog_.mutex_);
  watchdog_.watches_.erase(this);
}

// With no limit, the sum saturates at kNever.
void WriteWatchdog::Watch::WriteStarted() {
  due_ = absl::ToUnixMillis(MonotonicNow() + watchdog_.limit_);
}

WriteWatchdog::WriteWatchdog(absl::Duration limit)
    : limit_(limit),
      thread_("rondo-watchdog", std::clamp(limit / 4, absl::Milliseconds(10), absl::Seconds(1)),
              [this] { CancelOverdue(); }) {}

void WriteWatchdog::CancelOverdue() {
  constexpr char kCause[] = "a reply was not read for transfer_stall_seconds";
  const int64_t now = absl::ToUnixMillis(MonotonicNow());
  std::vector<grpc_call*> overdue;
  {
    const std::lock_guard lock(mutex_);
    for (Watch* watch : watches_) {
      if (watch->due_ > now) continue;
      watch->due_ = Watch::kNever;
      watch->call_.Report(Refuse(Reason::kDeadlineExceeded, kCause));
      grpc_call_ref(overdue.emplace_back(watch->call_.context.c_call()));
    }
  }
  // Outside the lock, which the end of a call takes.
  for (grpc_call* call : overdue) {
    grpc_call_cancel_with_status(call, GRPC_STATUS_CANCELLED, kCause, /*reserved=*/nullptr);
    grpc_call_unref(call);
  }
}

}  // namespace rondo
