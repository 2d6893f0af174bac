#include "tests/server/hash_backend.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

#include "gmock/gmock.h"

namespace rondo::test {
namespace {

Words LoadWords(const void* data, size_t count) {
  Words words(count);
  std::copy_n(static_cast<const std::byte*>(data), count * kWordBytes,
              reinterpret_cast<std::byte*>(words.data()));
  return words;
}

void StoreWords(const Words& words, std::byte* data) {
  std::ranges::copy(std::as_bytes(std::span(words)), data);
}

std::vector<Slot> SlotsOf(const Job& job) {
  if (const auto* request = std::get_if<ExportJob>(&job)) return {request->states[0].slot};
  if (const auto* request = std::get_if<ImportJob>(&job)) return {request->states[0].slot};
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

ModelPlan HashModel(int64_t slot_bytes, int64_t slice_tokens, int64_t spare_slots) {
  return {.slot_bytes = slot_bytes,
          .input_bytes = kWordBytes,
          .output_bytes = kWordBytes,
          .slice_tokens = slice_tokens,
          .spare_slots = spare_slots};
}

std::shared_ptr<Payload> StageWords(Staging& staging, const Words& tokens) {
  const int64_t bytes = std::ssize(tokens) * kWordBytes;
  const Lease lease = staging.Allocate(2 * bytes);
  if (lease == nullptr) return nullptr;
  StoreWords(tokens, lease.get());
  return std::make_shared<Payload>(lease, lease.get(), std::span(lease.get() + bytes, bytes));
}

Words ReadWords(Payload& payload) {
  const std::string& output = payload.ReadOutput();
  return LoadWords(output.data(), output.size() / kWordBytes);
}

HashBackend::HashBackend(std::vector<ModelPlan> models, const Limits& limits, int polls_per_job)
    : models_(std::move(models)),
      limits_(limits),
      polls_per_job_(polls_per_job),
      pool_(limits.state_pool_bytes / kWordBytes, 0xdeadbeef),
      staging_(limits.staging_bytes + limits.transfer_bytes),
      lanes_(limits.lanes) {}

void HashBackend::Start(int lane, Job job) {
  EXPECT_FALSE(lanes_.at(lane)) << "lane " << lane << " is busy";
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

void HashBackend::Run(const BatchJob& job) {
  EXPECT_THAT(std::ssize(job.runs),
              testing::AllOf(testing::Gt(0), testing::Le(limits_.max_batch_sessions)));
  int64_t bytes = 0;
  for (const TokenRun& run : job.runs) {
    bytes += 2 * kWordBytes * run.num_tokens;
    const uint64_t before = Load(job.model, run.read_slot, run.rewind);
    uint64_t state = before;
    Words states = AdvanceHash(state, LoadWords(run.input, run.num_tokens));
    StoreWords(states, run.output);
    Store(job.model, run.write_slot, state);
    if (run.draft) {
      EXPECT_EQ(run.phase, Phase::kDecode) << "only decode can draft";
      states.insert(states.begin(), before);
      states.pop_back();
      drafts_[run.write_slot] = std::move(states);
    }
  }
  EXPECT_LE(bytes, limits_.max_batch_bytes);
}

void HashBackend::Run(const ExportJob& job) {
  StoreWords({Load(job.model, job.states[0].slot, job.states[0].rewind)}, job.states[0].state);
}

void HashBackend::Run(const ImportJob& job) {
  Store(job.model, job.states[0].slot, LoadWords(job.states[0].state, 1).front());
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
