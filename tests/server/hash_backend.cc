#include "tests/server/hash_backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <utility>
#include <variant>

#include "gtest/gtest.h"
#include "server/engine/engine.h"

namespace rondo::test {
namespace {

constexpr uint64_t kGarbage = 0xdeadbeef;

Words LoadWords(const void* data, size_t count) {
  Words words(count);
  std::copy_n(static_cast<const std::byte*>(data), count * kWordBytes,
              reinterpret_cast<std::byte*>(words.data()));
  return words;
}

void StoreWords(const Words& words, std::byte* data) {
  std::ranges::copy(std::as_bytes(std::span(words)), data);
}

std::vector<Slot> SlotsOf(const std::vector<StateTransfer>& states) {
  std::vector<Slot> slots(states.size());
  std::ranges::transform(states, slots.begin(), &StateTransfer::slot);
  return slots;
}

std::vector<Slot> SlotsOf(const Job& job) {
  if (const auto* request = std::get_if<ExportJob>(&job)) return SlotsOf(request->states);
  if (const auto* request = std::get_if<ImportJob>(&job)) return SlotsOf(request->states);
  if (const auto* request = std::get_if<ForkJob>(&job)) return {request->from, request->to};
  std::vector<Slot> slots;
  for (const TokenRun& run : std::get<BatchJob>(job).runs) {
    slots.push_back(run.write_slot);
    if (run.read_slot != kNoSlot && run.read_slot != run.write_slot) slots.push_back(run.read_slot);
  }
  return slots;
}

}  // namespace

Words AdvanceHash(uint64_t& state, const Words& tokens) {
  Words outputs;
  for (const uint64_t token : tokens) {
    state = (state ^ (state >> 29) ^ token) * 0x9e3779b97f4a7c15 + 1;
    outputs.push_back(state);
  }
  return outputs;
}

std::string ReadoutOf(const Words& outputs, Readout readout) {
  std::string bytes;
  for (const uint64_t& output : outputs) {
    if (readout == Readout::kNone) break;
    if (readout == Readout::kLastLogits) bytes.clear();
    bytes.append(reinterpret_cast<const char*>(&output),
                 readout == Readout::kLogProbabilities ? sizeof(float) : kWordBytes);
  }
  return bytes;
}

SampledToken DrawToken(uint64_t state, float uniform) {
  return {.id = static_cast<int32_t>(((state >> 32) + std::lround(uniform * 1000)) % kVocabulary),
          .log_probability = -static_cast<float>(state >> 44)};
}

ModelPlan HashModel(int64_t slot_bytes, int64_t slice_tokens, int64_t spare_slots) {
  return {.slot_bytes = slot_bytes,
          .input_bytes = kWordBytes,
          .output_bytes = kWordBytes,
          .state_bytes = kWordBytes,
          .parked_bytes = slot_bytes / 2,
          .slice_tokens = slice_tokens,
          .spare_slots = spare_slots};
}

ModelPlan HashLanguageModel(int64_t slot_bytes, int64_t slice_tokens, int64_t spare_slots) {
  ModelPlan model = HashModel(slot_bytes, slice_tokens, spare_slots);
  model.logits_bytes = kWordBytes;
  model.network = true;
  return model;
}

std::shared_ptr<Payload> StageWords(Staging& staging, const Words& tokens, Readout readout) {
  const int64_t bytes = std::ssize(tokens) * kWordBytes;
  const Lease lease = staging.Allocate(2 * bytes);
  if (lease == nullptr) return nullptr;
  StoreWords(tokens, lease.get());
  const std::span output(lease.get() + bytes, ReadoutOf(tokens, readout).size());
  return std::make_shared<Payload>(lease, lease.get(), output);
}

Words ReadWords(Payload& payload) {
  const std::string& output = payload.ReadOutput();
  return LoadWords(output.data(), output.size() / kWordBytes);
}

HashBackend::HashBackend(std::vector<ModelPlan> models, const Limits& limits, int polls_per_job)
    : models_(std::move(models)),
      limits_(limits),
      polls_per_job_(polls_per_job),
      pool_(limits.state_pool_bytes / kWordBytes, kGarbage),
      staging_(Engine::StagingBytes(models_, limits, /*has_disk=*/true)),
      lanes_(limits.lanes) {}

void HashBackend::Reset() {
  std::ranges::fill(pool_, kGarbage);
  std::ranges::fill(lanes_, std::nullopt);
  drafts_.clear();
  broken_ = false;
}

void HashBackend::Start(int lane, Job job) {
  EXPECT_FALSE(lanes_.at(lane)) << "lane " << lane << " is busy";
  if (const auto* batch = std::get_if<BatchJob>(&job)) CheckBatch(*batch);
  std::vector<Slot> slots = SlotsOf(job);
  lanes_[lane] = {.job = std::move(job), .slots = std::move(slots)};

  std::vector<Slot> in_flight;
  for (const std::optional<Lane>& each : lanes_) {
    if (each) in_flight.insert(in_flight.end(), each->slots.begin(), each->slots.end());
  }
  std::ranges::sort(in_flight);
  EXPECT_EQ(std::ranges::adjacent_find(in_flight), in_flight.end()) << "a slot is in use twice";
}

std::optional<absl::StatusOr<JobTimes>> HashBackend::Poll(int lane) {
  if (++lanes_.at(lane).value().polls < polls_per_job_) return std::nullopt;
  const Job job = std::exchange(lanes_[lane], std::nullopt)->job;
  if (broken_.exchange(false)) return absl::InternalError("broken on purpose");
  std::visit([this](const auto& kind) { Run(kind); }, job);
  return JobTimes{.copy = absl::Microseconds(1), .kernel = absl::Microseconds(2)};
}

void HashBackend::CheckBatch(const BatchJob& job) const {
  ASSERT_FALSE(job.runs.empty());
  EXPECT_LE(std::ssize(job.runs), limits_.max_batch_sessions);
  const ModelPlan& model = models_.at(job.model);
  int64_t tokens = 0;
  int64_t bytes = 0;
  for (const TokenRun& run : job.runs) {
    tokens += run.num_tokens;
    bytes += kWordBytes * run.num_tokens + model.OutputOf(run.readout).For(run.num_tokens);
    EXPECT_TRUE(model.network || run.phase == job.runs.front().phase);
    EXPECT_TRUE(!run.draft || run.phase == Phase::kDecode);
  }
  EXPECT_LE(bytes, limits_.max_batch_bytes);
  if (!model.network) return;
  EXPECT_LE(tokens, limits_.max_batch_tokens);
  for (const std::optional<Lane>& lane : lanes_) {
    const auto* other = lane ? std::get_if<BatchJob>(&lane->job) : nullptr;
    EXPECT_TRUE(other == nullptr || other->model != job.model) << "two batches of one network";
  }
}

void HashBackend::Run(const BatchJob& job) {
  for (const TokenRun& run : job.runs) {
    const uint64_t before = Load(job.model, run.read_slot, run.rewind);
    uint64_t state = before;
    Words tokens;
    if (run.sampling) {
      const SampledToken token = DrawToken(state, run.sampling->uniform);
      std::memcpy(run.output, &token, sizeof(token));
      tokens.push_back(token.id);
    } else {
      tokens = LoadWords(run.input, run.num_tokens);
    }
    Words states = AdvanceHash(state, tokens);
    std::ranges::copy(ReadoutOf(states, run.readout), reinterpret_cast<char*>(run.output));
    Store(job.model, run.write_slot, state);
    if (run.draft) {
      states.insert(states.begin(), before);
      states.pop_back();
      drafts_[run.write_slot] = std::move(states);
    }
  }
}

// In host memory a state is the hash before each token of its draft, and then the hash after all.
void HashBackend::Run(const ExportJob& job) {
  for (const auto& [slot, state, rewind, draft_tokens] : job.states) {
    Words words;
    for (int back = draft_tokens; back >= 0; --back) {
      words.push_back(Load(job.model, slot, rewind + back));
    }
    StoreWords(words, state);
  }
}

void HashBackend::Run(const ImportJob& job) {
  for (const auto& [slot, state, rewind, draft_tokens] : job.states) {
    Words words = LoadWords(state, draft_tokens + 1);
    Store(job.model, slot, words.back());
    words.pop_back();
    drafts_[slot] = std::move(words);
  }
}

void HashBackend::Run(const ForkJob& job) {
  Store(job.model, job.to, Load(job.model, job.from, job.rewind));
}

std::span<uint64_t> HashBackend::WordsOf(int op, Slot slot) {
  const int64_t first = static_cast<int64_t>(slot) / kWordBytes;
  const int64_t count = models_.at(op).slot_bytes / kWordBytes;
  return {&pool_.at(first), &pool_.at(first + count - 1) + 1};
}

uint64_t HashBackend::Load(int op, Slot slot, int32_t rewind) {
  if (rewind != 0) {
    const Words& draft = drafts_[slot];
    if (rewind > 0 && rewind <= std::ssize(draft)) return draft[draft.size() - rewind];
    ADD_FAILURE() << "a rewind of " << rewind << " in a draft of " << draft.size();
  }
  if (slot == kNoSlot) return 0;
  const std::span<uint64_t> words = WordsOf(op, slot);
  EXPECT_EQ(std::ranges::count(words, words.front()), std::ssize(words)) << "slots overlap";
  return words.front();
}

void HashBackend::Store(int op, Slot slot, uint64_t state) {
  std::ranges::fill(WordsOf(op, slot), state);
  drafts_.erase(slot);
}

}  // namespace rondo::test
