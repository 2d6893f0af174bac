#include "server/rpc/import_reactor.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <span>
#include <utility>

#include "server/rpc/linger.h"
#include "server/rpc/parse.h"
#include "server/rpc/stall_timer.h"
#include "server/rpc/tensors.h"
#include "server/rpc/transfer_buffer.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"
#include "server/store/snapshot_decoder.h"

namespace rondo {
namespace {

Refusal RefusalOfSnapshot(const absl::Status& status) {
  const Reason reason = absl::IsFailedPrecondition(status) ? Reason::kForeignSnapshot
                        : absl::IsUnimplemented(status)    ? Reason::kNewerSnapshot
                        : absl::IsInvalidArgument(status)  ? Reason::kBadTensor
                        : absl::IsOutOfRange(status)       ? Reason::kBadValue
                                                           : Reason::kBadSnapshot;
  return Refuse(reason, status.message());
}

uint64_t NewUploadId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

// Decodes the file as it arrives. Whenever its buffer of pages is full it stops reading, and hands
// them to the scheduler. The last part, with the state, goes only once the whole file has passed.
class ImportReactor final : public grpc::ServerReadReactor<grpc::ByteBuffer> {
 public:
  ImportReactor(Call call, v1::ImportSessionResponse& response)
      : call_(std::move(call)), response_(response) {
    ReadNext();
  }

 private:
  const Model& model() const { return environment_.config.models[header_.session.model]; }

  void ReadNext() {
    timer_.Time([this] { StartRead(&bytes_); });
  }

  void OnReadDone(bool ok) override {
    if (linger_.started()) return linger_.OnReadDone(ok);
    if (!timer_.Stop()) return;
    more_may_come_ = ok;
    if (!ok) return environment_.snapshots.Post([this] { SubmitLastPart(); });
    if (auto refusal =
            ParseRequest(MessageLimits::Large(environment_.config.limits), bytes_, message_)) {
      return Fail(*std::move(refusal));
    }
    if (decoder_ ? !message_.has_data() : !message_.has_header()) return Fail(OutOfOrder());
    if (decoder_) {
      unread_ = std::as_bytes(std::span(message_.data()));
      return environment_.snapshots.Post([this] { Decode(); });
    }
    if (auto refusal = TakeHeader()) return Fail(*std::move(refusal));
    ReadNext();
  }

  std::optional<Refusal> TakeHeader() {
    const Config& config = environment_.config;
    call_.subject = Subject::Of(message_.header());
    if (auto refusal = ReadImportHeader(config, call_.identity, message_.header(), header_)) {
      return refusal;
    }
    if (auto refusal = state_.Allocate(environment_, claim_, StateBytes(model().program)))
      return refusal;
    SnapshotLayout layout = SnapshotLayout::Of(model().fingerprint, model().program);
    page_bytes_ = layout.pages.bytes();
    decoder_.emplace(std::move(layout), state_.bytes);
    return std::nullopt;
  }

  void Decode() {
    while (true) {
      const absl::Status status = decoder_->Feed(unread_);
      if (!status.ok()) return Fail(RefusalOfSnapshot(status));
      if (unread_.empty()) return ReadNext();

      if (part_.bytes.empty()) {
        if (auto refusal = AllocatePart()) return Fail(*std::move(refusal));
      }
      if (part_pages_ * page_bytes_ == std::ssize(part_.bytes)) return SubmitPart(nullptr);
      decoder_->GiveRoom(&part_.bytes[part_pages_++ * page_bytes_]);
    }
  }

  std::optional<Refusal> AllocatePart() {
    const int64_t pages = std::min(
        decoder_->pages(),
        PagesPerTransferPart(environment_.config.limits, std::ssize(state_.bytes), page_bytes_));
    return part_.Allocate(environment_, claim_, pages * page_bytes_);
  }

  void SubmitLastPart() {
    if (call_.context.IsCancelled()) {
      return Fail(Refuse(Reason::kCancelled, "the import was cancelled"));
    }
    if (!decoder_) return Fail(OutOfOrder());
    if (const absl::Status status = decoder_->Finish(); !status.ok()) {
      return Fail(RefusalOfSnapshot(status));
    }
    if (auto refusal = CheckStateValues(model(), state_.bytes)) return Fail(*std::move(refusal));
    SubmitPart(std::move(state_.lease));
  }

  // `state` is null for all parts but the last.
  void SubmitPart(Lease state) {
    const int64_t first = pages_submitted_;
    const int64_t count = std::exchange(part_pages_, 0);
    if (auto refusal =
            CheckPageValues(model(), first, page_bytes_, part_.bytes.first(count * page_bytes_))) {
      return Fail(*std::move(refusal));
    }
    pages_submitted_ += count;
    const bool last = state != nullptr;
    Import part{.session = header_.session,
                .request_id = header_.request_id,
                .position = Position{*decoder_->position()},
                .state = std::move(state),
                .on_answered = [this, last](Answer answer) { OnAnswered(std::move(answer), last); },
                .pages = {.first = first, .count = count, .bytes = part_.lease},
                .upload = upload_};
    environment_.engine.Post(
        [part = std::move(part)](Scheduler& scheduler, absl::Time now) mutable {
          scheduler.Submit(std::move(part), now);
        });
  }

  void OnAnswered(Answer answer, bool last) {
    if (!last && !answer.refusal) return environment_.snapshots.Post([this] { Decode(); });
    *response_.mutable_session() = DescribeSession(environment_.config, header_.session, answer);
    environment_.engine.AfterTombstones([this, answer = std::move(answer)] {
      environment_.replies.Post([this, answer] { End(answer); });
    });
  }

  void OnStall() {
    more_may_come_ = false;
    Fail(Refuse(Reason::kDeadlineExceeded, "the import sent nothing for transfer_stall_seconds (",
                absl::ToDoubleSeconds(environment_.config.limits.transfer_stall), ")"));
  }

  static Refusal OutOfOrder() {
    return Refuse(Reason::kBadRequest, "an import must be one header and then data");
  }

  void Fail(Refusal refusal) { End({.refusal = std::move(refusal)}); }

  // Cleans up before the client is answered, so that its next import finds the id and the memory
  // free.
  void End(const Answer& answer) {
    if (answer.refusal && pages_submitted_ > 0) {
      environment_.engine.Post(
          [abort = AbortImport{header_.session, upload_}](Scheduler& scheduler, absl::Time now) {
            scheduler.Submit(abort, now);
          });
    }
    state_ = part_ = {};
    claim_.Release();
    more_may_come_ ? linger_.Finish(call_.Conclude(answer)) : Finish(call_.Conclude(answer));
  }

  void OnDone() override { delete this; }

  Call call_;
  Environment& environment_ = call_.environment;
  v1::ImportSessionResponse& response_;
  const uint64_t upload_ = NewUploadId();
  StallTimer timer_{environment_.config.limits.transfer_stall, [this] { OnStall(); }};
  Linger<ServerReadReactor> linger_{call_, *this};
  bool more_may_come_ = true;

  grpc::ByteBuffer bytes_;
  v1::ImportSessionRequest message_;
  std::span<const std::byte> unread_;       // Of its data.
  Import header_;                           // Only the session and the request's id.
  std::optional<SnapshotDecoder> decoder_;  // Once the header has come.

  FairShare::Claim claim_{environment_.transfers, call_.identity};
  TransferBuffer state_;
  TransferBuffer part_;
  int64_t page_bytes_ = 0;
  int64_t part_pages_ = 0;  // Those that have been given to the decoder.
  int64_t pages_submitted_ = 0;
};

}  // namespace

grpc::ServerReadReactor<grpc::ByteBuffer>* StartImport(Call call,
                                                       v1::ImportSessionResponse& response) {
  return new ImportReactor(std::move(call), response);
}

}  // namespace rondo
