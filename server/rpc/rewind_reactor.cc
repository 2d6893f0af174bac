#include "server/rpc/rewind_reactor.h"

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "server/base/clock.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

// Shared between gRPC, for which it holds itself until OnDone, and the engine.
class RewindCall final : public grpc::ServerUnaryReactor, public AppendCall {
 public:
  RewindCall(Call call, v1::RewindResponse& response)
      : call_(std::move(call)), response_(response) {
    deadline = call_.Deadline();
  }

  void Start(std::shared_ptr<RewindCall> self, const v1::RewindRequest& request) {
    self_ = std::move(self);
    Append& append = appends.emplace_back();
    append.refusal = ReadRewind(call_.environment.config, call_.identity, request, append);
    if (!append.refusal) {
      append.payload = std::make_shared<Payload>(nullptr, nullptr, std::span<std::byte>());
    }
    call_.environment.engine.Post(
        [self = self_](Scheduler& scheduler, absl::Time now) { scheduler.Submit(self, now); });
  }

 private:
  void OnAnswered() override {
    call_.environment.replies.Post([self = self_] { self->Respond(); });
  }

  void Respond() {
    const Append& append = appends.front();
    const AppendOutcome& outcome = outcomes.front();
    Metrics& metrics = call_.environment.metrics;
    if (outcome.replayed) metrics.RecordReplay();
    if (outcome.times) metrics.RecordCommit(append, *outcome.times, MonotonicNow() - arrival_);
    if (!outcome.answer.refusal) {
      *response_.mutable_session() =
          DescribeSession(call_.environment.config, append.session, outcome.answer);
    }
    Finish(call_.Conclude(outcome.answer));
  }

  void OnCancel() override {
    call_.environment.engine.Post(
        [self = self_](Scheduler& scheduler, absl::Time now) { scheduler.Cancel(*self, now); });
  }

  void OnDone() override { self_.reset(); }

  const Call call_;
  v1::RewindResponse& response_;
  const absl::Time arrival_ = MonotonicNow();
  std::shared_ptr<RewindCall> self_;
};

}  // namespace

grpc::ServerUnaryReactor* StartRewind(const Call& call, const v1::RewindRequest& request,
                                      v1::RewindResponse& response) {
  const auto rewind = std::make_shared<RewindCall>(call, response);
  rewind->Start(rewind, request);
  return rewind.get();
}

}  // namespace rondo
