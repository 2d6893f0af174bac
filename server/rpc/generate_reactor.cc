#include "server/rpc/generate_reactor.h"

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "server/rpc/append_codec.h"
#include "server/rpc/generate_settings.h"
#include "server/rpc/generation_relay.h"

namespace rondo {
namespace {

// The engine's thread only wakes the sender. One sender at a time, a thread of the reply pool or of
// gRPC, takes all that the relays have gathered, so a slow client gets fewer and larger messages.
class GenerateReactor final : public GenerateWriter {
 public:
  GenerateReactor(Call call, std::unique_ptr<GenerationEncoder> encoder)
      : call_(std::move(call)), encoder_(std::move(encoder)) {}

  void Add(const v1::ListModelsResponse& catalog, const v1::GenerateRequest& request) {
    relays_.push_back(std::make_shared<GenerationRelay>(call_, [this] { WakeSender(); }));
    relays_.back()->Start(catalog, request);
    ++running_;
  }

  // The thread that adds the generations is the first sender.
  void Send() {
    while (messages_.empty()) {
      if (running_ == 0) return Finish(Verdict());
      if (!broken_) std::ranges::for_each(relays_, &GenerationRelay::Acknowledge);
      if (RetireUnlessWoken()) return;
      TakeUpdates();
    }
    watch_.WriteStarted();
    StartWrite(&messages_.front());
  }

 private:
  void WakeSender() {
    const std::lock_guard lock(mutex_);
    has_update_ = true;
    if (!std::exchange(sending_, true)) call_.environment.replies.Post([this] { Send(); });
  }

  bool RetireUnlessWoken() {
    const std::lock_guard lock(mutex_);
    sending_ = std::exchange(has_update_, false);
    return !sending_;
  }

  void TakeUpdates() {
    for (int index = 0; index < std::ssize(relays_); ++index) {
      GenerationRelay::Update update = relays_[index]->Take();
      if (update.response && !broken_ && !failure_.refusal) {
        encoder_->Encode(index, *update.response, messages_);
      }
      if (!update.end) continue;
      --running_;
      if (!update.end->refusal || failure_.refusal) continue;
      failure_ = *std::move(update.end);
      if (running_ > 0) CancelAll();
    }
  }

  void CancelAll() { std::ranges::for_each(relays_, &GenerationRelay::Cancel); }

  grpc::Status Verdict() const {
    // Cancelling is how a user stops a reply, so that is no refusal.
    const bool stopped = failure_.refusal && failure_.refusal->reason == Reason::kCancelled;
    return stopped ? call_.StatusFor(failure_) : call_.Conclude(failure_);
  }

  void OnWriteDone(bool ok) override {
    watch_.WriteEnded();
    messages_.pop_front();
    broken_ = !ok;  // OnCancel then ends the generations.
    if (broken_) messages_.clear();
    Send();
  }

  void OnCancel() override { CancelAll(); }
  void OnDone() override { delete this; }

  const Call call_;
  WriteWatchdog::Watch watch_{call_};
  std::vector<std::shared_ptr<GenerationRelay>> relays_;  // Fixed once the call has started.

  std::mutex mutex_;
  bool has_update_ = false;
  bool sending_ = true;

  // Only for the current sender.
  const std::unique_ptr<GenerationEncoder> encoder_;
  std::deque<grpc::ByteBuffer> messages_;
  int running_ = 0;  // Generations whose ends have not been taken.
  Answer failure_;
  bool broken_ = false;
};

class NativeEncoder final : public GenerationEncoder {
  void Encode(int /*index*/, const v1::GenerateResponse& response,
              std::deque<grpc::ByteBuffer>& messages) override {
    messages.push_back(rondo::Encode(response));
  }
};

}  // namespace

MessageLimits GenerateLimits(const Limits& limits, const v1::ListModelsResponse& catalog) {
  constexpr int64_t kMaxBytesPerToken = 5;
  int64_t tokens = 0;
  for (const v1::ModelInfo& model : catalog.models()) {
    if (model.vocabulary_size() > 0) tokens = std::max(tokens, MaxPromptTokens(limits, model));
  }
  return {.bytes = MessageLimits().bytes + kMaxControlBytes + tokens * kMaxBytesPerToken,
          .name = "a prompt's limit allows, with a grammar",
          .fields = kMaxControlFields};
}

GenerateWriter* StartGenerations(Call call, const v1::ListModelsResponse& catalog, int count,
                                 absl::FunctionRef<const v1::GenerateRequest&(int index)> request,
                                 std::unique_ptr<GenerationEncoder> encoder) {
  auto* reactor = new GenerateReactor(std::move(call), std::move(encoder));
  for (int index = 0; index < count; ++index) reactor->Add(catalog, request(index));
  reactor->Send();
  return reactor;
}

GenerateWriter* StartGenerate(Call call, const v1::ListModelsResponse& catalog,
                              const v1::GenerateRequest& request) {
  return StartGenerations(
      std::move(call), catalog, 1, [&](int) -> const v1::GenerateRequest& { return request; },
      std::make_unique<NativeEncoder>());
}

}  // namespace rondo
