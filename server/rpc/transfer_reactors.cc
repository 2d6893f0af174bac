#include "server/rpc/transfer_reactors.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <utility>

#include "server/rpc/call_status.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

// Room for one state of a model.
struct StateBuffer {
  std::optional<Refusal> Allocate(Environment& environment, int model) {
    const int64_t size = StateBytes(environment.config.models[model].op.spec);
    lease = environment.engine.transfer_staging().Allocate(size);
    if (lease == nullptr) {
      return Refuse(Reason::kOverloaded,
                    "the exports and imports in progress fill transfer_bytes (",
                    environment.config.limits.transfer_bytes, ")");
    }
    bytes = rest = std::span(lease.get(), size);
    return std::nullopt;
  }

  Lease lease;
  std::span<std::byte> bytes;
  std::span<std::byte> rest;  // Not yet sent, or not yet received.
};

class ExportReactor final : public grpc::ServerWriteReactor<v1::ExportSessionResponse> {
 public:
  ExportReactor(Environment& environment, grpc::CallbackServerContext& context,
                const v1::ExportSessionRequest& request)
      : environment_(environment), context_(context) {
    std::optional<Refusal> refusal =
        ReadSessionKey(environment.config, request.model(), request.session(), key_);
    if (!refusal) refusal = state_.Allocate(environment, key_.model);
    if (refusal) {
      End(refusal);
      return;
    }
    Export work{.session = key_, .state = state_.lease, .on_answered = [this](Answer answer) {
                  environment_.replies.Post([this, answer = std::move(answer)] { Begin(answer); });
                }};
    environment.engine.Post([work = std::move(work)](Scheduler& scheduler, absl::Time now) mutable {
      scheduler.Submit(std::move(work), now);
    });
  }

 private:
  void Begin(const Answer& answer) {
    if (answer.refusal) return End(answer.refusal);
    part_.set_position(static_cast<uint64_t>(answer.position));
    StartWrite(&part_);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return End(Refuse(Reason::kCancelled, "the export was cancelled"));
    if (state_.rest.empty()) return End(std::nullopt);
    // Well under the 4 MiB that gRPC clients accept by default, and under our own limit.
    const size_t part_bytes = std::min(kMiB, environment_.config.limits.max_message_bytes / 2);
    const size_t size = std::min(part_bytes, state_.rest.size());
    part_.set_data(std::string_view(reinterpret_cast<const char*>(state_.rest.data()), size));
    state_.rest = state_.rest.subspan(size);
    StartWrite(&part_);
  }

  void End(const std::optional<Refusal>& refusal) {
    state_ = {};  // Before the client hears, so that its next transfer finds the room.
    Finish(Conclude(context_, environment_.metrics, refusal));
  }

  void OnDone() override { delete this; }

  Environment& environment_;
  grpc::CallbackServerContext& context_;
  SessionKey key_;
  StateBuffer state_;
  v1::ExportSessionResponse part_;
};

class ImportReactor final : public grpc::ServerReadReactor<v1::ImportSessionRequest> {
 public:
  ImportReactor(Environment& environment, grpc::CallbackServerContext& context,
                v1::ImportSessionResponse& response)
      : environment_(environment), context_(context), response_(response) {
    StartRead(&part_);
  }

 private:
  void OnReadDone(bool ok) override {
    if (const std::optional<Refusal> refusal = ok ? TakePart() : CheckComplete()) {
      return End(refusal);
    }
    if (ok) return StartRead(&part_);

    environment_.engine.Post([this](Scheduler& scheduler, absl::Time now) {
      Import work = request_;
      work.state = std::move(state_.lease);
      Answer answer = scheduler.Submit(std::move(work), now);
      environment_.replies.Post([this, answer = std::move(answer)] { Respond(answer); });
    });
  }

  std::optional<Refusal> TakePart() {
    if (auto refusal = CheckMessageSize(environment_.config.limits, part_.ByteSizeLong())) {
      return refusal;
    }
    const bool first = state_.lease == nullptr;
    if (first ? !part_.has_header() : !part_.has_data()) return OutOfOrder();
    if (first) {
      if (auto refusal = ReadImportHeader(environment_.config, part_.header(), request_)) {
        return refusal;
      }
      return state_.Allocate(environment_, request_.session.model);
    }

    const std::string& data = part_.data();
    if (data.size() > state_.rest.size()) {
      return Refuse(Reason::kBadTensor, "tensor 'state' has more than the ", state_.bytes.size(),
                    " bytes that its shape needs");
    }
    std::memcpy(state_.rest.data(), data.data(), data.size());
    state_.rest = state_.rest.subspan(data.size());
    return std::nullopt;
  }

  std::optional<Refusal> CheckComplete() const {
    if (context_.IsCancelled()) return Refuse(Reason::kCancelled, "the import was cancelled");
    if (state_.lease == nullptr) return OutOfOrder();
    if (!state_.rest.empty()) {
      return Refuse(Reason::kBadTensor, "tensor 'state' has ",
                    state_.bytes.size() - state_.rest.size(), " bytes, but its shape needs ",
                    state_.bytes.size());
    }
    return CheckStateValues(state_.bytes);
  }

  static Refusal OutOfOrder() {
    return Refuse(Reason::kBadRequest, "an import must be one header and then data");
  }

  void Respond(const Answer& answer) {
    *response_.mutable_session() = DescribeSession(environment_.config, request_.session, answer);
    End(answer.refusal);
  }

  void End(const std::optional<Refusal>& refusal) {
    state_ = {};  // Before the client hears, so that its next transfer finds the room.
    Finish(Conclude(context_, environment_.metrics, refusal));
  }

  void OnDone() override { delete this; }

  Environment& environment_;
  grpc::CallbackServerContext& context_;
  v1::ImportSessionResponse& response_;
  v1::ImportSessionRequest part_;
  Import request_;
  StateBuffer state_;
};

}  // namespace

grpc::ServerWriteReactor<v1::ExportSessionResponse>* StartExport(
    Environment& environment, grpc::CallbackServerContext& context,
    const v1::ExportSessionRequest& request) {
  return new ExportReactor(environment, context, request);
}

grpc::ServerReadReactor<v1::ImportSessionRequest>* StartImport(
    Environment& environment, grpc::CallbackServerContext& context,
    v1::ImportSessionResponse& response) {
  return new ImportReactor(environment, context, response);
}

}  // namespace rondo
