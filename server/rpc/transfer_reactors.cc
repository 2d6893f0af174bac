#include "server/rpc/transfer_reactors.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "server/rpc/tensors.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"
#include "server/store/snapshot.h"

namespace rondo {
namespace {

SnapshotLayout LayoutOf(const Model& model) {
  return {.fingerprint = model.fingerprint, .tensors = StateLayout(model.program).Tensors()};
}

Refusal RefusalOfSnapshot(const absl::Status& status) {
  const Reason reason = absl::IsFailedPrecondition(status) ? Reason::kForeignSnapshot
                        : absl::IsUnimplemented(status)    ? Reason::kNewerSnapshot
                        : absl::IsInvalidArgument(status)  ? Reason::kBadTensor
                                                           : Reason::kBadSnapshot;
  return Refuse(reason, status.message());
}

// Room for one state of a model.
struct StateBuffer {
  std::optional<Refusal> Allocate(Environment& environment, const Model& model) {
    const int64_t size = StateBytes(model.program);
    lease = environment.engine.transfer_staging().Allocate(size);
    if (lease == nullptr) {
      return Refuse(Reason::kOverloaded,
                    "the exports and imports in progress fill transfer_bytes (",
                    environment.config.limits.transfer_bytes, ")");
    }
    bytes = std::span(lease.get(), size);
    return std::nullopt;
  }

  Lease lease;
  std::span<std::byte> bytes;
};

class ExportReactor final : public grpc::ServerWriteReactor<v1::ExportSessionResponse> {
 public:
  ExportReactor(Call call, const v1::ExportSessionRequest& request) : call_(std::move(call)) {
    std::optional<Refusal> refusal = ReadSessionKey(environment_.config, call_.identity,
                                                    request.model(), request.session(), key_);
    if (!refusal) refusal = state_.Allocate(environment_, model());
    if (refusal) {
      End({.refusal = refusal});
      return;
    }
    Export work{
        .session = key_, .state = state_.lease, .on_answered = [this](Answer answer) {
          environment_.snapshots.Post([this, answer = std::move(answer)] { Begin(answer); });
        }};
    environment_.engine.Post(
        [work = std::move(work)](Scheduler& scheduler, absl::Time now) mutable {
          scheduler.Submit(std::move(work), now);
        });
  }

 private:
  const Model& model() const { return environment_.config.models[key_.model]; }

  void Begin(const Answer& answer) {
    if (answer.refusal) return End(answer);
    part_.set_position(static_cast<uint64_t>(answer.position));
    header_ = EncodeSnapshotHeader(LayoutOf(model()), part_.position(), state_.bytes);
    unsent_header_ = header_;
    unsent_state_ = {reinterpret_cast<const char*>(state_.bytes.data()), state_.bytes.size()};
    WriteNext();
  }

  void WriteNext() {
    std::string_view& unsent = unsent_header_.empty() ? unsent_state_ : unsent_header_;
    if (unsent.empty()) return End({});
    // Well under the 4 MiB that gRPC clients accept by default, and under our own limit.
    const size_t part_bytes = std::min(kMiB, environment_.config.limits.max_message_bytes / 2);
    part_.set_data(unsent.substr(0, part_bytes));
    unsent.remove_prefix(part_.data().size());
    StartWrite(&part_);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return End({.refusal = Refuse(Reason::kCancelled, "the export was cancelled")});
    WriteNext();
  }

  void End(const Answer& answer) {
    state_ = {};  // Before the client hears, so that its next transfer finds the room.
    Finish(call_.Conclude(answer));
  }

  void OnDone() override { delete this; }

  const Call call_;
  Environment& environment_ = call_.environment;
  SessionKey key_;
  StateBuffer state_;
  std::string header_;
  std::string_view unsent_header_;
  std::string_view unsent_state_;
  v1::ExportSessionResponse part_;
};

class ImportReactor final : public grpc::ServerReadReactor<v1::ImportSessionRequest> {
 public:
  ImportReactor(Call call, v1::ImportSessionResponse& response)
      : call_(std::move(call)), response_(response) {
    StartRead(&part_);
  }

 private:
  const Model& model() const { return environment_.config.models[request_.session.model]; }

  void OnReadDone(bool ok) override {
    if (!ok) return environment_.snapshots.Post([this] { Submit(); });
    if (std::optional<Refusal> refusal = TakePart()) return End({.refusal = std::move(refusal)});
    StartRead(&part_);
  }

  std::optional<Refusal> TakePart() {
    const Config& config = environment_.config;
    if (auto refusal = CheckMessageSize(config.limits, part_.ByteSizeLong())) return refusal;
    if (decoder_ ? !part_.has_data() : !part_.has_header()) return OutOfOrder();
    if (decoder_) {
      const absl::Status status = decoder_->Feed(std::as_bytes(std::span(part_.data())));
      if (!status.ok()) return RefusalOfSnapshot(status);
      return std::nullopt;
    }
    if (auto refusal = ReadImportHeader(config, call_.identity, part_.header(), request_)) {
      return refusal;
    }
    if (auto refusal = state_.Allocate(environment_, model())) return refusal;
    decoder_.emplace(LayoutOf(model()), state_.bytes);
    return std::nullopt;
  }

  std::optional<Refusal> FinishDecoding() {
    if (call_.context.IsCancelled()) return Refuse(Reason::kCancelled, "the import was cancelled");
    if (!decoder_) return OutOfOrder();
    const absl::StatusOr<uint64_t> position = decoder_->Finish();
    if (!position.ok()) return RefusalOfSnapshot(position.status());
    request_.position = Position{*position};
    return CheckStateValues(model(), state_.bytes);
  }

  static Refusal OutOfOrder() {
    return Refuse(Reason::kBadRequest, "an import must be one header and then data");
  }

  void Submit() {
    if (std::optional<Refusal> refusal = FinishDecoding()) {
      return End({.refusal = std::move(refusal)});
    }
    request_.state = std::move(state_.lease);
    request_.on_answered = [this, key = request_.session](Answer answer) {
      *response_.mutable_session() = DescribeSession(environment_.config, key, answer);
      environment_.replies.Post([this, answer = std::move(answer)] { End(answer); });
    };
    environment_.engine.Post([this](Scheduler& scheduler, absl::Time now) {
      scheduler.Submit(std::move(request_), now);
    });
  }

  void End(const Answer& answer) {
    state_ = {};  // Before the client hears, so that its next transfer finds the room.
    Finish(call_.Conclude(answer));
  }

  void OnDone() override { delete this; }

  const Call call_;
  Environment& environment_ = call_.environment;
  v1::ImportSessionResponse& response_;
  v1::ImportSessionRequest part_;
  Import request_;
  StateBuffer state_;
  std::optional<SnapshotDecoder> decoder_;  // Once the header has come.
};

}  // namespace

grpc::ServerWriteReactor<v1::ExportSessionResponse>* StartExport(
    Call call, const v1::ExportSessionRequest& request) {
  return new ExportReactor(std::move(call), request);
}

grpc::ServerReadReactor<v1::ImportSessionRequest>* StartImport(
    Call call, v1::ImportSessionResponse& response) {
  return new ImportReactor(std::move(call), response);
}

}  // namespace rondo
