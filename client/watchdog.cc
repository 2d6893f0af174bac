#include "client/watchdog.h"

#include <condition_variable>
#include <mutex>
#include <stop_token>

namespace rondo::client {

Watchdog::Watchdog(grpc::ClientContext& context, std::chrono::milliseconds timeout)
    : thread_([this, &context, timeout](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any stopped;
        while (Clock::now() < fed_.load() + timeout) {
          stopped.wait_until(lock, stop, fed_.load() + timeout, [] { return false; });
          if (stop.stop_requested()) return;
        }
        fired_ = true;
        context.TryCancel();
      }) {}

grpc::Status Watchdog::Explain(const grpc::Status& status) const {
  if (!fired_ || status.error_code() != grpc::StatusCode::CANCELLED) return status;
  return {grpc::StatusCode::DEADLINE_EXCEEDED, "the stream stalled for longer than the timeout"};
}

}  // namespace rondo::client
