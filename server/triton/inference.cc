#include "server/triton/inference.h"

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/core/sequence.h"
#include "server/rpc/append_codec.h"
#include "server/rpc/parse.h"
#include "server/rpc/staged_appends.h"
#include "server/rpc/wire.h"
#include "server/triton/sequence_queue.h"
#include "server/triton/translation.h"

namespace rondo::triton {
namespace {

using Request = inference::ModelInferRequest;

// Stock clients show nothing of an error but its text, so the text says it all.
void AddDetailsToMessage(Answer& answer) {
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
  Inference(const Call& call, const Catalog& catalog, RefusedStarts& refused_starts, Form form,
            std::shared_ptr<SequenceQueue> queue)
      : environment_(call.environment),
        identity_(call.identity),
        catalog_(catalog),
        refused_starts_(refused_starts),
        form_(form),
        queue_(std::move(queue)),
        staged_(std::make_shared<StagedAppends>(call)) {}

  // A refusal is kept for the response, since it must not end a stream.
  std::optional<Refusal> Prepare(grpc::ByteBuffer& bytes) override {
    answer_.refusal = Stage(bytes);
    if (!translation_.request.appends().empty())
      subject_ = Subject::Of(translation_.request.appends(0));
    translation_.request.Clear();
    return std::nullopt;
  }

  void Submit(absl::AnyInvocable<void() &&> on_ready) override {
    on_ready_ = std::move(on_ready);
    if (answer_.refusal) return environment_.replies.Post([this] { Respond(); });
    queue_->Take(append().session, [this] { Replace(); });
  }

  void Cancel() override {
    queue_->Cancel();
    const std::lock_guard lock(mutex_);
    if (running_) staged_->Cancel();
  }

  grpc::ByteBuffer& response() override { return bytes_; }
  Answer verdict() const override { return answer_; }
  Subject subject() const override { return subject_; }
  int64_t payload_bytes() const override { return staged_->payload_bytes(); }

 private:
  Append& append() { return staged_->appends.front(); }

  std::optional<Refusal> Stage(grpc::ByteBuffer& bytes) {
    Request request;
    if (auto refusal =
            ParseRequest(MessageLimits::Large(environment_.config.limits), bytes, request)) {
      return refusal;
    }
    subject_.model = Subject::Clip(request.model_name());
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
    append().implicit_position = translation_.implicit_position;
    if (append().open) append().request_id.insert(0, kSequencePrefix);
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
    if (!append().open && append().implicit_position &&
        refused_starts_.Contains(append().session)) {
      answer_.refusal =
          Refuse(Reason::kSessionExists, "the start of sequence ", Quote(append().session.id),
                 " was refused, since a native session had that id");
      return environment_.replies.Post([this] { Finish(); });
    }
    if (!append().open || queue_->cancelled()) return Run();
    Append successor = append();
    successor.payload.reset();
    SubmitClose({.session = append().session, .successor = std::move(successor)},
                [this](Answer answer) {
                  answer_ = std::move(answer);
                  if (!answer_.refusal) {
                    refused_starts_.Set(append().session, false);
                    return Run();
                  }
                  if (answer_.refusal->reason == Reason::kSessionExists)
                    refused_starts_.Set(append().session, true);
                  Finish();
                });
  }

  void Run() {
    std::unique_lock lock(mutex_);
    if (!queue_->cancelled()) {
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
    staged_->WriteResults(native,
                          [this](size_t, const Refusal& refusal) { answer_.refusal = refusal; });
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
      environment_.engine.AfterTombstones(
          [this] { environment_.replies.Post([this] { Finish(); }); });
    });
  }

  void Finish() {
    queue_->Finish(append().session);
    Respond();
  }

  void Respond() {
    WritePosition(answer_, response_);
    if (answer_.refusal) {
      AddDetailsToMessage(answer_);
      response_.clear_outputs();
      response_.clear_raw_output_contents();
    }
    bytes_ = form_ == Form::kUnary ? Encode(std::exchange(response_, {})) : Encode(Wrap());
    std::exchange(on_ready_, nullptr)();  // This may destroy the object.
  }

  // A stream's refusal does not conclude the call, so it is counted here.
  inference::ModelStreamInferResponse Wrap() {
    inference::ModelStreamInferResponse wrapped;
    (*response_.mutable_parameters())["triton_final_response"].set_bool_param(true);
    wrapped.mutable_infer_response()->Swap(&response_);
    if (answer_.refusal) {
      wrapped.set_error_message(answer_.refusal->message);
      ReportRefusal(environment_.metrics, identity_, subject_, *answer_.refusal);
    }
    return wrapped;
  }

  Environment& environment_;
  const std::string identity_;
  const Catalog& catalog_;
  RefusedStarts& refused_starts_;
  const Form form_;
  const std::shared_ptr<SequenceQueue> queue_;
  const std::shared_ptr<StagedAppends> staged_;
  Translation translation_;
  absl::AnyInvocable<void() &&> on_ready_;
  Subject subject_;
  Answer answer_;
  inference::ModelInferResponse response_;
  grpc::ByteBuffer bytes_;

  std::mutex mutex_;
  bool running_ = false;  // The scheduler has the append.
};

}  // namespace

MakeExchange InferencesOfOneCall(const Catalog& catalog, RefusedStarts& refused_starts, Form form) {
  return [&catalog, &refused_starts, form,
          queue = std::make_shared<SequenceQueue>()](const Call& call) {
    return std::make_shared<Inference>(call, catalog, refused_starts, form, queue);
  };
}

}  // namespace rondo::triton
