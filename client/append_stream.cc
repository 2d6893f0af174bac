#include "client/append_stream.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "client/connection.h"
#include "client/wire.h"
#include "grpcpp/support/client_callback.h"

namespace rondo::client {

// gRPC runs the On... methods on its own threads, and never from within a Start... call.
class AppendStream::Reactor final
    : public grpc::ClientBidiReactor<v1::AppendRequest, v1::AppendResponse> {
 public:
  explicit Reactor(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::future<std::vector<AppendResult>> Send(std::span<const SessionAppend> appends) {
    v1::AppendRequest request = ToWire(appends);
    const std::lock_guard lock(mutex_);
    auto future = unanswered_.emplace_back(appends.size()).promise.get_future();
    if (phase_ == Phase::kIdle) Start(FirstSession(appends));
    if (phase_ == Phase::kOpen) {
      unwritten_.push_back(std::move(request));
      if (unwritten_.size() == 1) StartWrite(&unwritten_.front());
    }
    if (phase_ == Phase::kDone) FailUnanswered();
    return future;
  }

  void Cancel(absl::Status cause) {
    {
      const std::lock_guard lock(mutex_);
      failure_.Update(std::move(cause));
      if (phase_ == Phase::kIdle) phase_ = Phase::kDone;
    }
    context_.TryCancel();
  }

  bool ended() const {
    const std::lock_guard lock(mutex_);
    return phase_ >= Phase::kEnding || !failure_.ok();
  }

  void AwaitDone() {
    std::unique_lock lock(mutex_);
    done_.wait(lock, [this] { return phase_ == Phase::kDone; });
  }

 private:
  enum class Phase { kIdle, kOpen, kEnding, kDone };

  struct Unanswered {
    explicit Unanswered(size_t count) : appends(count) {}

    size_t appends;
    std::promise<std::vector<AppendResult>> promise;
  };

  void Start(std::string_view session) {
    connection_->AddMetadata(context_, session);
    connection_->stub().async()->AppendStream(&context_, this);
    AddHold();  // Keeps the call alive for as long as Send may start a write.
    StartRead(&response_);
    StartCall();
    phase_ = Phase::kOpen;
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return;  // The read fails too. The request stays, so that no other write starts.
    const std::lock_guard lock(mutex_);
    unwritten_.pop_front();
    if (!unwritten_.empty()) StartWrite(&unwritten_.front());
  }

  void OnReadDone(bool ok) override {
    std::unique_lock lock(mutex_);
    if (ok && !unanswered_.empty()) {
      Unanswered answered = std::move(unanswered_.front());
      unanswered_.pop_front();
      lock.unlock();
      connection_->MarkReached();
      answered.promise.set_value(FromWire(std::move(response_), answered.appends));
      StartRead(&response_);
      return;
    }
    phase_ = Phase::kEnding;
    lock.unlock();
    if (ok) Cancel(absl::InternalError("the server answered a message that was never sent"));
    RemoveHold();
  }

  void OnDone(const grpc::Status& status) override {
    const std::lock_guard lock(mutex_);
    failure_.Update(status.ok() ? absl::UnavailableError("the server ended the stream")
                                : StatusOf(status, context_));
    FailUnanswered();
    phase_ = Phase::kDone;
    done_.notify_all();
  }

  void FailUnanswered() {
    for (Unanswered& message : unanswered_) {
      message.promise.set_value({message.appends, {.status = failure_}});
    }
    unanswered_.clear();
  }

  const std::shared_ptr<Connection> connection_;
  grpc::ClientContext context_;
  v1::AppendResponse response_;  // Belongs to the read in progress.

  mutable std::mutex mutex_;  // Guards the rest.
  std::condition_variable done_;
  Phase phase_ = Phase::kIdle;
  absl::Status failure_;
  std::deque<v1::AppendRequest> unwritten_;  // The first is being written.
  std::deque<Unanswered> unanswered_;
};

AppendStream::AppendStream(const Client& client)
    : reactor_(std::make_unique<Reactor>(client.connection_)) {}

AppendStream::~AppendStream() {
  Cancel(absl::CancelledError("the stream was abandoned"));
  reactor_->AwaitDone();
}

std::future<std::vector<AppendResult>> AppendStream::Send(std::span<const SessionAppend> appends) {
  const absl::Status status = CheckShared(appends);
  if (status.ok()) return reactor_->Send(appends);
  std::promise<std::vector<AppendResult>> refused;
  refused.set_value({appends.size(), {.status = status}});
  return refused.get_future();
}

void AppendStream::Cancel(absl::Status cause) { reactor_->Cancel(std::move(cause)); }

bool AppendStream::ended() const { return reactor_->ended(); }

}  // namespace rondo::client
