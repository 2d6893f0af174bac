#include "server/rpc/append_reactors.h"

#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "server/rpc/handoff.h"
#include "server/rpc/linger.h"

namespace rondo {
namespace {

class UnaryAppend final : public grpc::ServerUnaryReactor {
 public:
  UnaryAppend(const Call& call, grpc::ByteBuffer request, grpc::ByteBuffer& response,
              const MakeExchange& make)
      : call_(call), exchange_(make(call)) {
    if (const std::optional<Refusal> refusal = exchange_->Prepare(request)) {
      exchange_.reset();
      Finish(call.Conclude({.refusal = refusal}));
      return;
    }
    exchange_->Submit([this, &response] {
      response.Swap(&exchange_->response());
      call_.subject = exchange_->subject();
      watch_.WriteStarted();
      Finish(call_.Conclude(exchange_->verdict()));
    });
  }

 private:
  void OnCancel() override {
    if (exchange_ != nullptr) exchange_->Cancel();
  }

  void OnDone() override { delete this; }

  Call call_;
  WriteWatchdog::Watch watch_{call_};
  std::shared_ptr<Exchange> exchange_;
};

}  // namespace

grpc::ServerUnaryReactor* StartAppend(const Call& call, const grpc::ByteBuffer& request,
                                      grpc::ByteBuffer& response, const MakeExchange& make) {
  return new UnaryAppend(call, request, response, make);
}

// Events come from gRPC's threads and from ours. Each one updates the state and calls
// Advance, under the mutex; gRPC never runs a reaction from inside the call that starts it.
class AppendStreams::Stream final : public Reactor {
 public:
  Stream(AppendStreams& streams, Call call, MakeExchange make)
      : streams_(streams), call_(std::move(call)), make_(std::move(make)) {
    StartRead(&request_);
  }

  // Takes no more requests.
  void End(std::optional<Refusal> refusal) {
    const std::lock_guard lock(mutex_);
    if (!ending_) refusal_ = std::move(refusal);
    ending_ = true;
    Advance();
  }

 private:
  static constexpr size_t kMaxPendingMessages = 32;

  struct Pending {
    std::shared_ptr<Exchange> exchange;
    bool ready = false;
  };

  // A message from its arrival until it is submitted.
  struct Arriving {
    std::shared_ptr<Exchange> exchange;
    int64_t bytes = 0;
    grpc::ByteBuffer request;
    bool prepared = false;
    std::optional<Refusal> refusal;
  };

  // Staging takes about as long as reading, so for a client that pipelines the two overlap.
  void OnReadDone(bool ok) override {
    if (linger_.started()) return linger_.OnReadDone(ok);
    if (!ok) return End(std::nullopt);
    std::unique_lock lock(mutex_);
    reading_ = false;
    if (ending_) return request_.Clear();
    const bool pipelined = !arriving_.empty() || !pending_.empty();
    Arriving& arriving =
        arriving_.emplace_back(make_(call_), static_cast<int64_t>(request_.Length()));
    arriving.request.Swap(&request_);
    held_bytes_ += arriving.bytes;
    if (pipelined) Advance();
    lock.unlock();

    HandOffStaging(call_.environment, arriving.bytes, [this, &arriving] { Prepare(arriving); });
  }

  void Prepare(Arriving& arriving) {
    arriving.refusal = arriving.exchange->Prepare(arriving.request);

    const std::lock_guard lock(mutex_);
    arriving.prepared = true;
    for (; !arriving_.empty() && arriving_.front().prepared; arriving_.pop_front()) {
      Submit(arriving_.front());
    }
    Advance();
  }

  void Submit(Arriving& arriving) {
    held_bytes_ -= arriving.bytes;
    if (abandoned_ || refused_) return;
    if (arriving.refusal) {
      refusal_ = std::move(arriving.refusal);
      ending_ = refused_ = true;
      return;
    }
    held_bytes_ += arriving.exchange->payload_bytes();
    Pending& pending = pending_.emplace_back(std::move(arriving.exchange));
    pending.exchange->Submit([this, &pending] {
      const std::lock_guard lock(mutex_);
      pending.ready = true;
      Advance();
    });
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    writing_ = false;
    watch_.WriteEnded();
    PopFront();
    if (!ok) Abandon();
    Advance();
  }

  void OnCancel() override {
    const std::lock_guard lock(mutex_);
    Abandon();
    Advance();
  }

  void OnDone() override {
    {
      // Also waits for the thread that called Finish to let go of our mutex.
      const std::lock_guard streams_lock(streams_.mutex_);
      const std::lock_guard lock(mutex_);
      streams_.open_.erase(this);
    }
    delete this;
  }

  // Nobody will read the remaining responses.
  void Abandon() {
    if (std::exchange(abandoned_, true)) return;
    ending_ = true;
    for (const Pending& pending : pending_) pending.exchange->Cancel();
  }

  void PopFront() {
    held_bytes_ -= pending_.front().exchange->payload_bytes();
    pending_.pop_front();
  }

  // A stream that reads no further lets HTTP/2 flow control slow its client down.
  bool BackedUp() const {
    return arriving_.size() + pending_.size() >= kMaxPendingMessages ||
           held_bytes_ >= call_.environment.config.limits.staging_bytes / 4;
  }

  // Starts whichever of a write, a read and the finish is now due.
  void Advance() {
    while (!writing_ && !pending_.empty() && pending_.front().ready) {
      if (abandoned_) {
        PopFront();
      } else {
        writing_ = true;
        // Responses that are ready together leave together. But the first write also carries the
        // headers, and would never end if they were held back.
        grpc::WriteOptions options;
        if (std::exchange(has_written_, true) && pending_.size() > 1 && pending_[1].ready) {
          options.set_buffer_hint();
        }
        watch_.WriteStarted();
        StartWrite(&pending_.front().exchange->response(), options);
      }
    }
    if (!ending_ && !reading_ && !BackedUp()) {
      reading_ = true;
      StartRead(&request_);
    }
    if (ending_ && arriving_.empty() && pending_.empty() && !std::exchange(finished_, true)) {
      const grpc::Status status = call_.Conclude({.refusal = refusal_});
      refused_ && !reading_ ? linger_.Finish(status) : Finish(status);
    }
  }

  AppendStreams& streams_;
  const Call call_;
  WriteWatchdog::Watch watch_{call_};
  Linger<Reactor> linger_{call_, *this};
  const MakeExchange make_;
  grpc::ByteBuffer request_;  // Belongs to the one read in progress.

  std::mutex mutex_;
  std::deque<Arriving> arriving_;
  std::deque<Pending> pending_;  // From admission until written, in order.
  int64_t held_bytes_ = 0;
  bool reading_ = true;
  bool writing_ = false;
  bool has_written_ = false;
  bool ending_ = false;
  bool refused_ = false;  // A whole message was refused, so later ones must not run.
  bool abandoned_ = false;
  bool finished_ = false;
  std::optional<Refusal> refusal_;
};

AppendStreams::Reactor* AppendStreams::Start(Call call, MakeExchange make) {
  auto* stream = new Stream(*this, std::move(call), std::move(make));
  const std::lock_guard lock(mutex_);
  open_.insert(stream);
  return stream;
}

void AppendStreams::EndAll() {
  const std::lock_guard lock(mutex_);
  for (Stream* stream : open_) stream->End(ShuttingDown());
}

}  // namespace rondo
