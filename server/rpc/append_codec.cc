#include "server/rpc/append_codec.h"

#include <cstdint>
#include <string>
#include <tuple>
#include <utility>

#include "google/protobuf/arena.h"
#include "google/protobuf/io/coded_stream.h"
#include "grpcpp/impl/proto_utils.h"
#include "server/rpc/parse.h"
#include "server/rpc/staged_appends.h"
#include "server/rpc/wire.h"
#include "server/rpc/wire_fields.h"

namespace rondo {
namespace {

using google::protobuf::io::CodedInputStream;

struct Counts {
  int64_t appends = 0;
  int64_t tensors = 0;
};

// An empty submessage takes two bytes on the wire and about a hundred once parsed, so a limit on a
// message's size is not by itself a limit on memory. Counting skips the data without reading it.
Counts CountSubmessages(grpc::ByteBuffer& bytes) {
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream stream(&reader);
  Counts counts;
  ForEachSubmessage(stream, [&](int field) {
    if (field == v1::AppendRequest::kSharedInputsFieldNumber) ++counts.tensors;
    if (field != v1::AppendRequest::kAppendsFieldNumber) return;
    ++counts.appends;
    // Too short to hold many, and in shared memory they all are.
    constexpr int kShortAppendBytes = 128;
    if (stream.BytesUntilLimit() <= kShortAppendBytes) return;
    ForEachSubmessage(stream, [&](int inner) {
      if (inner == v1::SessionAppend::kInputsFieldNumber) ++counts.tensors;
    });
  });
  return counts;
}

std::optional<Refusal> CheckSizes(const Limits& limits, grpc::ByteBuffer& bytes, Counts& counts) {
  if (auto refusal = CheckMessageSize(MessageLimits::Large(limits), bytes)) return refusal;

  constexpr int64_t kTensorsPerAppend = 16;  // More than any model takes.
  counts = CountSubmessages(bytes);
  if (counts.appends > limits.max_appends_per_message ||
      counts.tensors > limits.max_appends_per_message * kTensorsPerAppend) {
    return Refuse(Reason::kTooLarge, "the message has ", counts.appends, " appends and ",
                  counts.tensors, " tensors, more than max_appends_per_message (",
                  limits.max_appends_per_message, ") allows");
  }
  return std::nullopt;
}

// Refuses each append of a message, which it only counts.
class ShedExchange final : public Exchange {
 public:
  explicit ShedExchange(const Call& call)
      : environment_(call.environment), identity_(call.identity) {}

  std::optional<Refusal> Prepare(grpc::ByteBuffer& bytes) override {
    const Limits& limits = environment_.config.limits;
    Counts counts;
    if (auto too_large = CheckSizes(limits, bytes, counts)) return too_large;
    v1::AppendResponse one;
    const Refusal refusal =
        Refuse(Reason::kOverloaded, "the appends in progress are at max_queued_appends (",
               limits.max_queued_appends, ")");
    WriteError(refusal, *one.add_results()->mutable_error());
    // Messages laid end to end are read as one, with all of their results.
    const std::string result = one.SerializeAsString();
    std::string results;
    for (int64_t index = 0; index < counts.appends; ++index) results += result;
    const grpc::Slice slice(results);
    response_ = grpc::ByteBuffer(&slice, 1);
    ReportRefusal(environment_.metrics, identity_, {}, refusal, counts.appends);
    return std::nullopt;
  }

  void Submit(absl::AnyInvocable<void() &&> on_ready) override {
    environment_.replies.Post(std::move(on_ready));
  }

  void Cancel() override {}
  grpc::ByteBuffer& response() override { return response_; }
  int64_t payload_bytes() const override { return 0; }

 private:
  Environment& environment_;
  const std::string identity_;
  grpc::ByteBuffer response_;
};

class AppendExchange final : public Exchange {
 public:
  explicit AppendExchange(const Call& call)
      : environment_(call.environment), appends_(std::make_shared<StagedAppends>(call)) {}

  std::optional<Refusal> Prepare(grpc::ByteBuffer& bytes) override {
    auto& request = *google::protobuf::Arena::Create<v1::AppendRequest>(&request_arena_);
    if (auto refusal = Decode(environment_.config.limits, bytes, request)) return refusal;
    return appends_->Prepare(request);
  }

  void Submit(absl::AnyInvocable<void() &&> on_ready) override {
    appends_->Submit([this, on_ready = std::move(on_ready)]() mutable {
      google::protobuf::Arena arena;
      auto& response = *google::protobuf::Arena::Create<v1::AppendResponse>(&arena);
      appends_->WriteResults(response, [this](size_t index, const Refusal& refusal) {
        appends_->Report(index, refusal);
      });
      response_ = Encode(response);
      std::move(on_ready)();
    });
    request_arena_.Reset();  // Only now, since freeing a large request is slow.
  }

  void Cancel() override { appends_->Cancel(); }
  grpc::ByteBuffer& response() override { return response_; }
  int64_t payload_bytes() const override { return appends_->payload_bytes(); }

 private:
  Environment& environment_;
  const std::shared_ptr<StagedAppends> appends_;
  google::protobuf::Arena request_arena_;
  grpc::ByteBuffer response_;
};

}  // namespace

std::optional<Refusal> Decode(const Limits& limits, grpc::ByteBuffer& bytes,
                              v1::AppendRequest& request) {
  Counts counts;
  if (auto refusal = CheckSizes(limits, bytes, counts)) return refusal;
  constexpr int64_t kFieldsPerAppend = 256;  // Enough for as many tensors as it may have.
  MessageLimits allowed = MessageLimits::Large(limits);
  allowed.fields += limits.max_appends_per_message * kFieldsPerAppend;
  return ParseRequest(allowed, bytes, request);
}

grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message) {
  grpc::ByteBuffer bytes;
  bool owned = false;
  // It fails only past 2 GiB, which max_message_bytes rules out.
  std::ignore =
      grpc::SerializationTraits<google::protobuf::MessageLite>::Serialize(message, &bytes, &owned);
  return bytes;
}

std::shared_ptr<Exchange> MakeAppendExchange(const Call& call) {
  const Environment& environment = call.environment;
  if (environment.backlog.MustShed(environment.config.limits.max_queued_appends)) {
    return std::make_shared<ShedExchange>(call);
  }
  return std::make_shared<AppendExchange>(call);
}

}  // namespace rondo
