#include "server/rpc/append_exchange.h"

#include <span>
#include <string>
#include <utility>

#include "google/protobuf/arena.h"
#include "kernels/round_up.h"
#include "server/engine/clock.h"
#include "server/rpc/append_codec.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"
#include "spdlog/spdlog.h"

namespace rondo {

AppendExchange::AppendExchange(const Call& call)
    : environment_(call.environment), identity_(call.identity), arrival_(MonotonicNow()) {
  deadline = call.Deadline();
}

AppendExchange::~AppendExchange() { environment_.unsent_bytes -= unsent_bytes_; }

std::optional<Refusal> AppendExchange::Prepare(grpc::ByteBuffer& bytes) {
  const Limits& limits = environment_.config.limits;
  google::protobuf::Arena arena;
  v1::AppendRequest& request = *google::protobuf::Arena::Create<v1::AppendRequest>(&arena);
  if (auto refusal = Decode(limits, bytes, request)) return refusal;

  int64_t reply_bytes = 0;
  appends.reserve(request.appends_size());
  for (const v1::SessionAppend& entry : request.appends()) {
    Append& append = appends.emplace_back();
    append.refusal = ReadAppend(environment_.config, identity_, entry, append);
    if (append.refusal) continue;
    reply_bytes += OutputBytesOf(append);
    input_bytes_ += RoundUp(append.tokens * ModelOf(append).input_bytes, kStagingAlignment);
    output_bytes_ += RoundUp(OutputBytesOf(append), kStagingAlignment);
  }
  if (reply_bytes > limits.max_message_bytes) {
    return Refuse(Reason::kTooLarge, "the message asks for ", reply_bytes,
                  " bytes of output, more than max_message_bytes (", limits.max_message_bytes, ")");
  }
  if (payload_bytes() > limits.staging_bytes) {
    return Refuse(Reason::kTooLarge, "the message's inputs and outputs take ", payload_bytes(),
                  " bytes, more than staging_bytes (", limits.staging_bytes, ")");
  }

  // This refuses the whole message, because even a reply from the cache adds to the backlog.
  unsent_bytes_ = reply_bytes;
  if (environment_.unsent_bytes.fetch_add(reply_bytes) + reply_bytes > limits.transport_bytes) {
    return Refuse(Reason::kOverloaded,
                  "the replies that clients have yet to read fill "
                  "transport_bytes (",
                  limits.transport_bytes, ")");
  }
  Stage(request);
  return std::nullopt;
}

// One lease holds all the inputs and then all the outputs, so a message allocates once.
void AppendExchange::Stage(const v1::AppendRequest& request) {
  const Lease lease = environment_.engine.append_staging().Allocate(payload_bytes());
  int64_t input_offset = 0;
  int64_t output_offset = input_bytes_;
  for (int index = 0; index < request.appends_size(); ++index) {
    Append& append = appends[index];
    if (append.refusal) continue;
    if (lease == nullptr) {
      append.refusal = StagingFull(environment_.config.limits);
      continue;
    }
    const Model& model = ModelOf(append);
    std::byte* const input = lease.get() + input_offset;
    const std::span output(lease.get() + output_offset, OutputBytesOf(append));
    input_offset += RoundUp(append.tokens * model.input_bytes, kStagingAlignment);
    output_offset += RoundUp(std::ssize(output), kStagingAlignment);

    append.refusal = PackInputs(model, request.appends(index), append.tokens, input);
    if (!append.refusal) append.payload = std::make_shared<Payload>(lease, input, output);
  }
}

void AppendExchange::Submit(absl::AnyInvocable<void() &&> on_ready) {
  on_ready_ = std::move(on_ready);
  environment_.engine.Post([self = shared_from_this()](Scheduler& scheduler, absl::Time now) {
    scheduler.Submit(self, now);
  });
}

void AppendExchange::Cancel() {
  environment_.engine.Post([self = shared_from_this()](Scheduler& scheduler, absl::Time now) {
    scheduler.Cancel(*self, now);
  });
}

void AppendExchange::OnAnswered() {
  environment_.replies.Post([self = shared_from_this()] { self->Respond(); });
}

void AppendExchange::Respond() {
  google::protobuf::Arena arena;
  v1::AppendResponse& response = *google::protobuf::Arena::Create<v1::AppendResponse>(&arena);
  for (size_t index = 0; index < appends.size(); ++index) {
    WriteResult(appends[index], outcomes[index], *response.add_results());
  }
  outcomes.clear();  // A slow reader should not also pin the cache's copies.
  response_ = Encode(response);
  std::move(on_ready_)();
}

void AppendExchange::WriteResult(const Append& append, const AppendOutcome& outcome,
                                 v1::AppendResult& result) {
  Metrics& metrics = environment_.metrics;
  result.set_position(static_cast<uint64_t>(outcome.answer.position));
  result.set_epoch(static_cast<uint64_t>(outcome.answer.epoch));
  if (const std::optional<Refusal>& refusal = outcome.answer.refusal) {
    v1::Error& error = *result.mutable_error();
    error.set_code(CodeOf(refusal->reason));
    error.set_reason(ToWire(refusal->reason));
    error.set_message(refusal->message);
    metrics.RecordRefusal(refusal->reason);
    spdlog::debug("refused an append ({}): {}", NameOf(refusal->reason), refusal->message);
    return;
  }

  // Also without a readout, since reading is what frees the staging memory.
  const std::string& data = outcome.payload->ReadOutput();
  if (append.readout != Readout::kNone) {
    WriteOutput(ModelOf(append), append.readout, data, *result.add_outputs());
  }
  result.set_replayed(outcome.replayed);

  if (outcome.replayed) metrics.RecordReplay();
  if (outcome.times) metrics.RecordCommit(append, *outcome.times, MonotonicNow() - arrival_);
}

}  // namespace rondo
