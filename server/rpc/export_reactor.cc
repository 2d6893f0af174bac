#include "server/rpc/export_reactor.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "server/rpc/stall_timer.h"
#include "server/rpc/tensors.h"
#include "server/rpc/transfer_buffer.h"
#include "server/rpc/validation.h"
#include "server/store/snapshot.h"

namespace rondo {
namespace {

// The scheduler gives the state and the tail pages first, as the session stood at one moment. The
// sealed pages, which never change, are then fetched a part at a time as the client reads.
class ExportReactor final : public grpc::ServerWriteReactor<v1::ExportSessionResponse> {
 public:
  ExportReactor(Call call, const v1::ExportSessionRequest& request) : call_(std::move(call)) {
    if (std::optional<Refusal> refusal = Prepare(request)) {
      End({.refusal = std::move(refusal)});
      return;
    }
    Fetch({.state = state_.lease, .pages = {.bytes = tail_.lease}}, &ExportReactor::SendHeader);
  }

 private:
  using Step = void (ExportReactor::*)();

  std::optional<Refusal> Prepare(const v1::ExportSessionRequest& request) {
    const Config& config = environment_.config;
    if (auto refusal =
            ReadSessionKey(config, call_.identity, request.model(), request.session(), key_)) {
      return refusal;
    }
    layout_ = SnapshotLayout::Of(model().fingerprint, model().program);
    if (auto refusal = state_.Allocate(environment_, claim_, StateBytes(model().program)))
      return refusal;
    return tail_.Allocate(environment_, claim_, kMaxTailPages * layout_.pages.bytes());
  }

  // Goes on with `next` on a thread that has time to hash what came.
  void Fetch(Export work, Step next) {
    work.session = key_;
    work.on_answered = [this, next](Answer answer) {
      environment_.snapshots.Post([this, next, answer = std::move(answer)] {
        if (answer.refusal) return End(answer);
        if (!encoder_) first_answer_ = answer;
        (this->*next)();
      });
    };
    environment_.engine.Post(
        [work = std::move(work)](Scheduler& scheduler, absl::Time now) mutable {
          scheduler.Submit(std::move(work), now);
        });
  }

  // An import would refuse the file, and by then the session may be gone.
  void EndNotFinite(const Refusal& bad_value) {
    Answer answer = first_answer_;
    answer.refusal = Refuse(Reason::kNotFinite, "session ", Quote(key_.id),
                            " cannot be exported: ", bad_value.message);
    End(answer);
  }

  const Model& model() const { return environment_.config.models[key_.model]; }

  void SendHeader() {
    if (const auto bad = CheckStateValues(model(), state_.bytes)) return EndNotFinite(*bad);
    const uint64_t position = Number(first_answer_.position);
    if (const int64_t page_bytes = layout_.pages.bytes(); page_bytes > 0) {
      pages_ = layout_.PagesAt(position).held;
      sealed_pages_ =
          layout_.pages.At(position, static_cast<int>(first_answer_.rewindable_tokens)).sealed;
      part_pages_ = std::min(
          sealed_pages_,
          PagesPerTransferPart(environment_.config.limits, std::ssize(state_.bytes), page_bytes));
      if (auto refusal = part_.Allocate(environment_, claim_, part_pages_ * page_bytes)) {
        return End({.refusal = std::move(refusal)});
      }
    }
    message_.set_position(position);
    encoder_.emplace(layout_, SnapshotExtent{.position = position}, state_.bytes);
    Send(std::as_bytes(std::span(encoder_->header())), &ExportReactor::SendState);
  }

  void SendState() { Send(state_.bytes, &ExportReactor::FetchSealedPages); }

  void FetchSealedPages() {
    part_pages_ = std::min(part_pages_, sealed_pages_ - next_page_);
    if (part_pages_ == 0) return SendPages(tail_, pages_ - next_page_, &ExportReactor::SendTrailer);
    Fetch({.pages = {.first = next_page_, .count = part_pages_, .bytes = part_.lease},
           .epoch = first_answer_.epoch},
          &ExportReactor::SendSealedPages);
  }

  void SendSealedPages() { SendPages(part_, part_pages_, &ExportReactor::FetchSealedPages); }

  void SendPages(const TransferBuffer& buffer, int64_t count, Step next) {
    const int64_t page_bytes = layout_.pages.bytes();
    for (int64_t page = 0; page < count; ++page)
      encoder_->AddPage(&buffer.bytes[page * page_bytes]);
    const std::span pages = buffer.bytes.first(count * page_bytes);
    if (const auto bad = CheckPageValues(model(), next_page_, page_bytes, pages)) {
      return EndNotFinite(*bad);
    }
    next_page_ += count;
    Send(pages, next);
  }

  void SendTrailer() {
    trailer_ = encoder_->Trailer();
    Send(std::as_bytes(std::span(trailer_)), &ExportReactor::Succeed);
  }

  void Succeed() { End({}); }

  // The bytes must last until `next` is called.
  void Send(std::span<const std::byte> bytes, Step next) {
    unsent_ = bytes;
    after_sending_ = next;
    WriteNext();
  }

  void WriteNext() {
    if (unsent_.empty()) return (this->*after_sending_)();
    // Well under the 4 MiB that gRPC clients accept by default, and under our own limit.
    const int64_t count =
        std::min({std::ssize(unsent_), kMiB, environment_.config.limits.max_message_bytes / 2});
    message_.set_data(std::string_view(reinterpret_cast<const char*>(unsent_.data()), count));
    unsent_ = unsent_.subspan(count);
    timer_.Time([this] { StartWrite(&message_); });
  }

  void OnWriteDone(bool ok) override {
    if (!timer_.Stop()) return;
    if (!ok) return End({.refusal = Refuse(Reason::kCancelled, "the export was cancelled")});
    WriteNext();
  }

  void OnStall() {
    call_.context.TryCancel();  // A status alone would wait behind the unread message.
    End({.refusal = Refuse(Reason::kDeadlineExceeded,
                           "the export was not read for transfer_stall_seconds")});
  }

  void End(const Answer& answer) {
    state_ = tail_ = part_ = {};  // Before the client hears, so that its next transfer finds room.
    claim_.Release();
    Finish(call_.Conclude(answer));
  }

  void OnDone() override { delete this; }

  const Call call_;
  Environment& environment_ = call_.environment;
  StallTimer timer_{environment_.config.limits.transfer_stall, [this] { OnStall(); }};
  SessionKey key_;
  SnapshotLayout layout_;
  FairShare::Claim claim_{environment_.transfers, call_.identity};
  TransferBuffer state_;
  TransferBuffer tail_;
  TransferBuffer part_;

  Answer first_answer_;
  std::optional<SnapshotEncoder> encoder_;
  int64_t pages_ = 0;
  int64_t sealed_pages_ = 0;
  int64_t part_pages_ = 0;
  int64_t next_page_ = 0;
  std::string trailer_;

  std::span<const std::byte> unsent_;
  Step after_sending_ = nullptr;
  v1::ExportSessionResponse message_;
};

}  // namespace

grpc::ServerWriteReactor<v1::ExportSessionResponse>* StartExport(
    Call call, const v1::ExportSessionRequest& request) {
  return new ExportReactor(std::move(call), request);
}

}  // namespace rondo
