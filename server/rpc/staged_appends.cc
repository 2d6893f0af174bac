#include "server/rpc/staged_appends.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "kernels/round_up.h"
#include "server/base/clock.h"
#include "server/rpc/handoff.h"
#include "server/rpc/packing.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"

namespace rondo {

StagedAppends::StagedAppends(const Call& call)
    : environment_(call.environment), identity_(call.identity), arrival_(MonotonicNow()) {
  deadline = call.Deadline();
  message_.Set(1);
}

std::optional<Refusal> StagedAppends::Prepare(v1::AppendRequest& request) {
  unseen_.Set(1);
  unanswered_appends_.Set(request.appends_size());
  const Config& config = environment_.config;
  if (auto refusal = shared_.Find(config, environment_.regions, identity_, request)) return refusal;
  if (!shared_.stay_on_device()) {
    if (auto refusal = shared_.ReadInputs(request)) return refusal;
  }
  appends.resize(request.appends_size());
  for (int index = 0; index < request.appends_size(); ++index) {
    Append& append = appends[index];
    append.refusal =
        ReadAppend(config, identity_, request.appends(index), shared_.stay_on_device(), append);
  }
  if (auto refusal = shared_.stay_on_device() ? StageOnDevice() : StageOnHost(request)) {
    return refusal;
  }
  // A retry would find the original's outputs in place of its inputs.
  if (shared_.OutputOverlapsInputs()) {
    for (Append& append : appends) append.input_digest = 0;
  }
  return std::nullopt;
}

// One lease holds all the inputs and then all the outputs, so a message allocates once.
std::optional<Refusal> StagedAppends::StageOnHost(const v1::AppendRequest& request) {
  const Limits& limits = environment_.config.limits;
  int64_t reply_bytes = 0;
  for (const Append& append : appends) {
    if (append.refusal) continue;
    reply_bytes += OutputBytesOf(append);
    input_bytes_ += RoundUp(append.tokens * ModelOf(append).input_bytes, kStagingAlignment);
    output_bytes_ += RoundUp(OutputBytesOf(append), kStagingAlignment);
  }
  if (reply_bytes > limits.max_message_bytes) {
    return Refuse(Reason::kTooLarge, "the message asks for ", reply_bytes,
                  " bytes of output, more than max_message_bytes (", limits.max_message_bytes, ")");
  }
  if (auto refusal = CheckStagedSize(limits, payload_bytes())) return refusal;

  // This refuses the whole message, because even a reply from the cache adds to the backlog.
  if (unsent_bytes_.Set(reply_bytes) > limits.transport_bytes) {
    return Refuse(Reason::kOverloaded,
                  "the replies that clients have yet to read fill transport_bytes (",
                  limits.transport_bytes, ")");
  }
  if (auto refusal = reply_claim_.Grow(reply_bytes)) return refusal;

  Lease lease;
  const std::optional<Refusal> no_room = Allocate(environment_.engine.append_staging(), lease);
  std::vector<HostPacking> packings;
  packings.reserve(appends.size());
  int64_t input_offset = 0;
  int64_t output_offset = input_bytes_;
  for (int index = 0; index < request.appends_size(); ++index) {
    Append& append = appends[index];
    if (append.refusal) continue;
    const Model& model = ModelOf(append);
    if (no_room) {
      append.refusal = no_room;
      packings.push_back({model, request.appends(index), nullptr, append});
      continue;
    }
    std::byte* const input = lease.get() + input_offset;
    const std::span output(lease.get() + output_offset, OutputBytesOf(append));
    input_offset += RoundUp(append.tokens * model.input_bytes, kStagingAlignment);
    output_offset += RoundUp(std::ssize(output), kStagingAlignment);

    append.payload = std::make_shared<Payload>(lease, input, output);
    packings.push_back({model, request.appends(index), input, append});
  }
  PackInputs(packings, environment_.packers);
  for (Append& append : appends) {
    if (append.refusal) append.payload = nullptr;
  }
  return std::nullopt;
}

// The inputs are copied, so that what runs is what was checked. The outputs go straight to the
// client.
std::optional<Refusal> StagedAppends::StageOnDevice() {
  const Model& model = shared_.model();
  input_bytes_ = shared_.tokens() * model.input_bytes;
  Lease records;
  const std::optional<Refusal> no_room = Allocate(environment_.regions.device_staging(), records);
  std::vector<PackedToken> tokens;
  if (!no_room) {
    auto packed = environment_.regions.device().Pack(shared_.PackingInto(records.get()));
    if (!packed.ok()) return Refuse(Reason::kDeviceFailed, packed.status().message());
    tokens = *std::move(packed);
  }

  const Lease lease(records.get(), [records, region = shared_.output_region()](std::byte*) {});
  for (size_t index = 0; index < appends.size(); ++index) {
    Append& append = appends[index];
    if (!append.refusal) append.refusal = no_room;
    if (append.refusal) continue;
    const int64_t first = shared_.FirstToken(index);
    AcceptPacked(std::span(tokens).subspan(first, append.tokens), append);
    if (append.refusal) continue;
    append.payload = Payload::Delivering(lease, lease.get() + first * model.input_bytes,
                                         shared_.OutputOnDevice(index), shared_.OutputPlace(index));
  }
  return std::nullopt;
}

std::optional<Refusal> StagedAppends::Allocate(Staging& staging, Lease& lease) {
  if (auto refusal = queue_claim_.Grow(std::ssize(appends))) return refusal;
  if (auto refusal = staging_claim_.Grow(payload_bytes())) return refusal;
  lease = staging.Allocate(payload_bytes());
  if (lease == nullptr) return StagingFull(environment_.config.limits);
  return std::nullopt;
}

void StagedAppends::Submit(absl::AnyInvocable<void() &&> on_answered) {
  on_answered_ = std::move(on_answered);
  environment_.engine.Post([self = shared_from_this()](Scheduler& scheduler, absl::Time now) {
    scheduler.Submit(self, now);
    self->unseen_.Set(0);
  });
}

void StagedAppends::Cancel() {
  environment_.engine.Post([self = shared_from_this()](Scheduler& scheduler, absl::Time now) {
    scheduler.Cancel(*self, now);
  });
}

void StagedAppends::OnAnswered() {
  unanswered_appends_.Set(0);
  queue_claim_.Release();
  staging_claim_.Release();
  auto reply = [self = shared_from_this()] {
    HandOffReply(self->environment_, self->payload_bytes(),
                 [self] { std::exchange(self->on_answered_, nullptr)(); });
  };
  if (std::ranges::none_of(appends, &Append::open)) return reply();
  environment_.engine.AfterTombstones(std::move(reply));
}

void StagedAppends::WriteResults(v1::AppendResponse& response,
                                 absl::FunctionRef<void(size_t, const Refusal&)> on_refusal) {
  response.mutable_results()->Reserve(static_cast<int>(appends.size()));
  environment_.metrics.RecordCommits(*this, MonotonicNow() - arrival_);
  for (size_t index = 0; index < appends.size(); ++index) {
    if (auto refusal = WriteResult(index, *response.add_results())) on_refusal(index, *refusal);
  }
  outcomes.clear();
}

void StagedAppends::Report(size_t index, const Refusal& refusal) const {
  const Append& append = appends[index];
  const bool has_model = append.session.model != SessionKey::kNoModel;
  ReportRefusal(environment_.metrics, identity_,
                {.model = has_model ? ModelOf(append).name : "", .session = append.session.id},
                refusal);
}

std::optional<Refusal> StagedAppends::WriteResult(size_t index, v1::AppendResult& result) {
  const AppendOutcome& outcome = outcomes[index];
  result.set_position(Number(outcome.answer.position));
  result.set_epoch(Number(outcome.answer.epoch));
  result.set_cached_tokens(outcome.answer.cached_tokens);
  std::optional<Refusal> refusal =
      outcome.answer.refusal ? outcome.answer.refusal : Deliver(index, result);
  if (refusal) {
    WriteError(*refusal, *result.mutable_error());
  } else if (outcome.replayed) {
    result.set_replayed(true);
    environment_.metrics.RecordReplay();
  }
  return refusal;
}

std::optional<Refusal> StagedAppends::Deliver(size_t index, v1::AppendResult& result) {
  const Append& append = appends[index];
  const std::shared_ptr<Payload>& payload = outcomes[index].payload;
  // Also without a readout, since reading is what frees the staging memory.
  const std::string& data = payload->ReadOutput();
  if (payload->delivers() && append.tokens > 0) {
    if (payload->place() == shared_.OutputPlace(index)) return std::nullopt;
    return Refuse(
        Reason::kReplyLost,
        "this request has committed, and its output went to the shared memory that it named then");
  }
  if (append.readout == Readout::kNone || shared_.WriteOutput(index, data)) return std::nullopt;
  WriteOutput(ModelOf(append), append.readout, absl::MakeCordFromExternal(data, [payload] {}),
              *result.add_outputs());
  return std::nullopt;
}

}  // namespace rondo
