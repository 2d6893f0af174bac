#include "server/rpc/append_reactors.h"

#include <deque>
#include <memory>
#include <optional>
#include <utility>

namespace rondo {
namespace {

class UnaryAppend final : public grpc::ServerUnaryReactor {
 public:
  UnaryAppend(const Call& call, grpc::ByteBuffer request, grpc::ByteBuffer& response,
              const MakeExchange& make)
      : exchange_(make(call)) {
    if (const std::optional<Refusal> refusal = exchange_->Prepare(request)) {
      exchange_.reset();
      Finish(call.Conclude({.refusal = refusal}));
      return;
    }
    exchange_->Submit([this, call, &response] {
      response.Swap(&exchange_->response());
      Finish(call.Conclude(exchange_->verdict()));
    });
  }

 private:
  void OnCancel() override {
    if (exchange_ != nullptr) exchange_->Cancel();
  }

  void OnDone() override { delete this; }

  std::shared_ptr<Exchange> exchange_;
};

}  // namespace

grpc::ServerUnaryReactor* StartAppend(const Call& call, const grpc::ByteBuffer& request,
                                      grpc::ByteBuffer& response, const MakeExchange& make) {
  return new UnaryAppend(call, request, response, make);
}

// Events come from gRPC's threads and from the reply pool. Each one updates the state and calls
// Advance, under the mutex; gRPC never runs a reaction from inside the call that starts it.
class AppendStreams::Stream final : public Reactor {
 public:
  Stream(AppendStreams& streams, Call call, MakeExchange make)
      : streams_(streams), call_(std::move(call)), make_(std::move(make)) {
    StartRead(&request_);
  }

  // Takes no more requests. The first reason given is the call's status.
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

  void OnReadDone(bool ok) override {
    if (!ok) return End(std::nullopt);
    std::shared_ptr<Exchange> exchange = make_(call_);
    if (std::optional<Refusal> refusal = exchange->Prepare(request_)) {
      return End(std::move(refusal));
    }

    const std::lock_guard lock(mutex_);
    reading_ = false;
    if (ending_) return;
    pending_bytes_ += exchange->payload_bytes();
    Pending& pending = pending_.emplace_back(std::move(exchange));
    pending.exchange->Submit([this, &pending] {
      const std::lock_guard ready_lock(mutex_);
      pending.ready = true;
      Advance();
    });
    Advance();
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    writing_ = false;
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
    pending_bytes_ -= pending_.front().exchange->payload_bytes();
    pending_.pop_front();
  }

  // A stream that reads no further lets HTTP/2 flow control slow its client down.
  bool BackedUp() const {
    return pending_.size() >= kMaxPendingMessages ||
           pending_bytes_ >= call_.environment.config.limits.staging_bytes / 4;
  }

  // Starts whichever of a write, a read and the finish is now due.
  void Advance() {
    while (!writing_ && !pending_.empty() && pending_.front().ready) {
      if (abandoned_) {
        PopFront();
      } else {
        writing_ = true;
        // Responses that are ready together leave together.
        grpc::WriteOptions options;
        if (pending_.size() > 1 && pending_[1].ready) options.set_buffer_hint();
        StartWrite(&pending_.front().exchange->response(), options);
      }
    }
    if (!ending_ && !reading_ && !BackedUp()) {
      reading_ = true;
      StartRead(&request_);
    }
    if (ending_ && pending_.empty() && !std::exchange(finished_, true)) {
      Finish(call_.Conclude({.refusal = refusal_}));
    }
  }

  AppendStreams& streams_;
  const Call call_;
  const MakeExchange make_;
  grpc::ByteBuffer request_;  // Belongs to the one read in progress.

  std::mutex mutex_;
  std::deque<Pending> pending_;  // From admission until written, in order.
  int64_t pending_bytes_ = 0;
  bool reading_ = true;
  bool writing_ = false;
  bool ending_ = false;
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
  for (Stream* stream : open_) {
    stream->End(Refuse(Reason::kShuttingDown, "the server is shutting down"));
  }
}

}  // namespace rondo
