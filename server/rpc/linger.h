#pragma once

#include <optional>
#include <utility>

#include "absl/time/time.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/status.h"
#include "server/base/clock.h"
#include "server/rpc/call.h"
#include "server/rpc/stall_timer.h"

namespace rondo {

// Finishes a call whose client may still be sending. gRPC follows such a call's status with a reset
// of the stream, on which some proxies, HAProxy 2.6 among them, drop the status. So if the call has
// the header `via`, its remaining messages are first read and thrown away: until the client ends
// them or pauses for a second, and for at most transfer_stall_seconds.
template <typename Reactor>
class Linger {
 public:
  // Both must outlive this.
  Linger(const Call& call, Reactor& reactor) : call_(call), reactor_(reactor) {}

  // No read may be in progress. From then on, the reactor passes its OnReadDone on.
  void Finish(grpc::Status status) {
    if (status.ok() || !call_.context.client_metadata().contains("via")) {
      return reactor_.Finish(std::move(status));
    }
    status_ = std::move(status);
    deadline_ = MonotonicNow() + call_.environment.config.limits.transfer_stall;
    Read();
  }

  bool started() const { return status_.has_value(); }

  void OnReadDone(bool ok) {
    if (!timer_.Stop()) return;
    discarded_.Clear();
    ok&& MonotonicNow() < deadline_ ? Read() : reactor_.Finish(*status_);
  }

 private:
  void Read() {
    timer_.Time([this] { reactor_.StartRead(&discarded_); });
  }

  const Call& call_;
  Reactor& reactor_;
  std::optional<grpc::Status> status_;
  absl::Time deadline_;
  grpc::ByteBuffer discarded_;
  StallTimer timer_{absl::Seconds(1), [this] { reactor_.Finish(*status_); }};
};

}  // namespace rondo
