#include "server/rpc/rewind_reactor.h"

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "server/engine/clock.h"
#include "server/rpc/call_status.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

// Shared between gRPC, for which it holds itself until OnDone, and the engine.
class RewindCall final : public grpc::ServerUnaryReactor, public AppendCall {
 public:
  RewindCall(Environment& environment, grpc::CallbackServerContext& context,
             v1::RewindResponse& response)
      : environment_(environment), context_(context), response_(response) {
    deadline = arrival_ + absl::FromChrono(context.deadline() - std::chrono::system_clock::now());
  }

  void Start(std::shared_ptr<RewindCall> self, const v1::RewindRequest& request) {
    self_ = std::move(self);
    Append& append = appends.emplace_back();
    append.refusal = ReadRewind(environment_.config, request, append);
    if (!append.refusal) {
      append.payload = std::make_shared<Payload>(nullptr, nullptr, std::span<std::byte>());
    }
    environment_.engine.Post(
        [call = self_](Scheduler& scheduler, absl::Time now) { scheduler.Submit(call, now); });
  }

 private:
  void OnAnswered() override {
    environment_.replies.Post([call = self_] { call->Respond(); });
  }

  void Respond() {
    const Append& append = appends.front();
    const AppendOutcome& outcome = outcomes.front();
    Metrics& metrics = environment_.metrics;
    if (outcome.replayed) metrics.RecordReplay();
    if (outcome.times) metrics.RecordCommit(append, *outcome.times, MonotonicNow() - arrival_);
    if (!outcome.answer.refusal) {
      *response_.mutable_session() =
          DescribeSession(environment_.config, append.session, outcome.answer);
    }
    Finish(Conclude(context_, metrics, outcome.answer.refusal));
  }

  void OnCancel() override {
    environment_.engine.Post(
        [call = self_](Scheduler& scheduler, absl::Time now) { scheduler.Cancel(*call, now); });
  }

  void OnDone() override { self_.reset(); }

  Environment& environment_;
  grpc::CallbackServerContext& context_;
  v1::RewindResponse& response_;
  const absl::Time arrival_ = MonotonicNow();
  std::shared_ptr<RewindCall> self_;
};

}  // namespace

grpc::ServerUnaryReactor* StartRewind(Environment& environment,
                                      grpc::CallbackServerContext& context,
                                      const v1::RewindRequest& request,
                                      v1::RewindResponse& response) {
  const auto call = std::make_shared<RewindCall>(environment, context, response);
  call->Start(call, request);
  return call.get();
}

}  // namespace rondo
