#include "server/triton/inference.h"

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "google/protobuf/io/coded_stream.h"
#include "grpcpp/impl/proto_utils.h"
#include "server/rpc/append_codec.h"
#include "server/rpc/staged_appends.h"
#include "server/rpc/submessages.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"
#include "server/triton/translation.h"
#include "server/triton/turns.h"
#include "spdlog/spdlog.h"

namespace rondo::triton {
namespace {

using Request = inference::ModelInferRequest;

// As for an AppendRequest, a limit on the message's size is not by itself a limit on memory.
int64_t CountFields(grpc::ByteBuffer& bytes) {
  grpc::ProtoBufferReader reader(&bytes);
  google::protobuf::io::CodedInputStream stream(&reader);
  int64_t count = 0;
  ForEachSubmessage(stream, [&](int field) {
    ++count;
    if (field == Request::kInputsFieldNumber || field == Request::kOutputsFieldNumber) {
      ForEachSubmessage(stream, [&](int /*inner*/) { ++count; });
    }
  });
  return count;
}

std::optional<Refusal> Parse(const Limits& limits, grpc::ByteBuffer& bytes, Request& request) {
  constexpr int64_t kMaxFields = 1024;
  if (!bytes.Valid()) return Refuse(Reason::kBadRequest, "the call has no message");
  if (auto refusal = CheckMessageSize(limits, bytes.Length())) return refusal;
  if (CountFields(bytes) > kMaxFields) {
    return Refuse(Reason::kTooLarge, "the message's parameters and tensors have more than ",
                  kMaxFields, " fields");
  }
  if (grpc::SerializationTraits<Request>::Deserialize(&bytes, &request).ok()) return std::nullopt;
  return Refuse(Reason::kBadRequest,
                "the message is not a ModelInferRequest, or has a string that is not UTF-8");
}

// Stock clients show nothing of an error but its text, so the text says it all.
void SpellOut(Answer& answer) {
  auto& [reason, message] = *answer.refusal;
  message = absl::StrCat(v1::Reason_Name(ToWire(reason)), ": ", message);
  if (answer.epoch == Epoch{}) return;
  absl::StrAppend(&message, " [position ", Number(answer.position), ", epoch ",
                  Number(answer.epoch), "]");
}

// Whether a close was refused only because its session had ended in some other way.
bool IsGone(Reason reason) {
  return reason == Reason::kWrongEpoch || CodeOf(reason) == grpc::StatusCode::NOT_FOUND;
}

// One request, which takes up to three steps: the close of the sequence that it replaces, the
// append, and the close of the sequence that it ends. Each step is started by the answer to the one
// before, so one thread at a time has the members, apart from Cancel.
class Inference final : public Exchange {
 public:
  Inference(const Call& call, const Catalog& catalog, Form form, std::shared_ptr<Turns> turns)
      : environment_(call.environment),
        catalog_(catalog),
        form_(form),
        turns_(std::move(turns)),
        staged_(std::make_shared<StagedAppends>(call)) {}

  // A refusal is kept for the response, since it must not end a stream.
  std::optional<Refusal> Prepare(grpc::ByteBuffer& bytes) override {
    answer_.refusal = Stage(bytes);
    translation_.request.Clear();
    return std::nullopt;
  }

  void Submit(absl::AnyInvocable<void() &&> on_ready) override {
    on_ready_ = std::move(on_ready);
    if (answer_.refusal) return environment_.replies.Post([this] { Respond(); });
    turns_->Take(append().session, [this] { Replace(); });
  }

  void Cancel() override {
    turns_->Cancel();
    const std::lock_guard lock(mutex_);
    if (running_) staged_->Cancel();
  }

  grpc::ByteBuffer& response() override { return bytes_; }
  Answer verdict() const override { return answer_; }
  int64_t payload_bytes() const override { return staged_->payload_bytes(); }

 private:
  Append& append() { return staged_->appends.front(); }

  std::optional<Refusal> Stage(grpc::ByteBuffer& bytes) {
    Request request;
    if (auto refusal = Parse(environment_.config.limits, bytes, request)) return refusal;
    constexpr size_t kMaxIdBytes = 1024;
    if (request.id().size() > kMaxIdBytes) {
      return Refuse(Reason::kTooLarge, "the request's id has more than ", kMaxIdBytes, " bytes");
    }
    response_.set_id(request.id());
    const v1::ModelInfo* model = nullptr;
    if (auto refusal = catalog_.Find(request.model_name(), request.model_version(), model)) {
      return refusal;
    }
    response_.set_model_name(model->name());
    response_.set_model_version(kModelVersion);
    if (auto refusal = Translate(*model, request, translation_)) return refusal;
    if (auto refusal = staged_->Prepare(translation_.request)) return refusal;
    append().anywhere = translation_.anywhere;
    return std::nullopt;
  }

  // Calls `then` with the answer, on a thread of the reply pool.
  void SubmitClose(Close close, absl::AnyInvocable<void(Answer) &&> then) {
    close.on_answered = [&replies = environment_.replies,
                         then = std::move(then)](Answer answer) mutable {
      replies.Post([then = std::move(then), answer = std::move(answer)]() mutable {
        std::move(then)(std::move(answer));
      });
    };
    environment_.engine.Post(
        [close = std::move(close)](Scheduler& scheduler, absl::Time now) mutable {
          scheduler.Submit(std::move(close), now);
        });
  }

  void Replace() {
    if (!append().open || turns_->cancelled()) return Run();
    Append successor = append();
    successor.payload.reset();
    SubmitClose({.session = append().session, .successor = std::move(successor)},
                [this](Answer answer) {
                  answer_ = std::move(answer);
                  answer_.refusal ? Finish() : Run();
                });
  }

  void Run() {
    std::unique_lock lock(mutex_);
    if (!turns_->cancelled()) {
      running_ = true;
      return staged_->Submit([this] { OnAppended(); });
    }
    lock.unlock();
    answer_.refusal = Refuse(Reason::kCancelled, "the call was cancelled before its turn");
    environment_.replies.Post([this] { Finish(); });
  }

  void OnAppended() {
    {
      const std::lock_guard lock(mutex_);  // Also waits for Run to let go of it.
      running_ = false;
    }
    answer_ = staged_->outcomes.front().answer;
    if (answer_.refusal) return Finish();
    v1::AppendResponse native;
    // The output of a commit may no longer be had.
    staged_->WriteResults(native, [this](const Refusal& refusal) { answer_.refusal = refusal; });
    if (!answer_.refusal) WriteCommit(translation_, native.results(0), response_);
    translation_.end ? End() : Finish();
  }

  void End() {
    SubmitClose({.session = append().session, .epoch = answer_.epoch}, [this](Answer answer) {
      if (answer.refusal && !IsGone(answer.refusal->reason)) {
        answer_.refusal =
            Refuse(answer.refusal->reason,
                   "the tokens have committed, but the sequence may outlast its end: ",
                   answer.refusal->message);
      }
      Finish();
    });
  }

  void Finish() {
    turns_->Finish(append().session);
    Respond();
  }

  void Respond() {
    WritePlace(answer_, response_);
    if (answer_.refusal) {
      SpellOut(answer_);
      response_.clear_outputs();
      response_.clear_raw_output_contents();
    }
    bytes_ = form_ == Form::kUnary ? Encode(std::exchange(response_, {})) : Encode(Wrap());
    std::exchange(on_ready_, nullptr)();  // This may be the end of us.
  }

  // A stream's refusal does not conclude the call, so it is counted here.
  inference::ModelStreamInferResponse Wrap() {
    inference::ModelStreamInferResponse wrapped;
    (*response_.mutable_parameters())["triton_final_response"].set_bool_param(true);
    wrapped.mutable_infer_response()->Swap(&response_);
    if (answer_.refusal) {
      wrapped.set_error_message(answer_.refusal->message);
      environment_.metrics.RecordRefusal(answer_.refusal->reason);
      spdlog::debug("refused an inference: {}", answer_.refusal->message);
    }
    return wrapped;
  }

  Environment& environment_;
  const Catalog& catalog_;
  const Form form_;
  const std::shared_ptr<Turns> turns_;
  const std::shared_ptr<StagedAppends> staged_;
  Translation translation_;
  absl::AnyInvocable<void() &&> on_ready_;
  Answer answer_;
  inference::ModelInferResponse response_;
  grpc::ByteBuffer bytes_;

  std::mutex mutex_;
  bool running_ = false;  // The scheduler has the append.
};

}  // namespace

MakeExchange InferencesOfOneCall(const Catalog& catalog, Form form) {
  return [&catalog, form, turns = std::make_shared<Turns>()](const Call& call) {
    return std::make_shared<Inference>(call, catalog, form, turns);
  };
}

}  // namespace rondo::triton
