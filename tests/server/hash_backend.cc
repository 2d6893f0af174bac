#include "tests/server/hash_backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <numeric>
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

std::vector<Slot> SlotsIn(const std::vector<StateTransfer>& states) {
  std::vector<Slot> slots(states.size());
  std::ranges::transform(states, slots.begin(), &StateTransfer::slot);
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

SampledToken DrawToken(uint64_t state, Position position, const Sampling& sampling, uint64_t seed) {
  const float uniform = UniformAt(seed, static_cast<int64_t>(position));
  uint64_t id = (state >> 32) + std::lround(uniform * 1000);
  if (sampling.top_k == kRepetitive.top_k && id / kVocabulary % 32 != 0) id = Number(position);
  return {.id = static_cast<int32_t>(id % kVocabulary),
          .log_probability = -static_cast<float>(state >> 44)};
}

std::vector<SampledToken> DrawTokens(const Words& prompt, const GenerateSettings& settings,
                                     int64_t count) {
  uint64_t state = 0;
  AdvanceHash(state, prompt);
  std::vector<SampledToken> tokens;
  for (Position position{prompt.size()}; std::ssize(tokens) < count; position = position + 1) {
    tokens.push_back(DrawToken(state, position, settings.sampling, settings.seed));
    AdvanceHash(state, {static_cast<uint64_t>(tokens.back().id)});
  }
  return tokens;
}

ModelPlan HashModel(int64_t slot_bytes, int64_t slice_tokens, int64_t prefill_slots) {
  return {.slot_bytes = slot_bytes,
          .input_bytes = kWordBytes,
          .output_bytes = kWordBytes,
          .state_bytes = kWordBytes,
          .offloaded_bytes = slot_bytes / 2,
          .slice_tokens = slice_tokens,
          .prefill_slots = prefill_slots};
}

ModelPlan HashLanguageModel(int64_t slot_bytes, int64_t slice_tokens, int64_t prefill_slots) {
  ModelPlan model = HashModel(slot_bytes, slice_tokens, prefill_slots);
  model.logits_bytes = kWordBytes;
  model.network = true;
  return model;
}

ModelPlan WithPages(ModelPlan model, int64_t max_context_tokens) {
  model.page_bytes = kPageBytes;
  model.pages_per_part = 1;
  model.max_context_tokens = max_context_tokens;
  return model;
}

Words RowsFor(uint64_t state, int64_t tokens) {
  uint64_t seed = state;
  Words rows = AdvanceHash(seed, Words(tokens));
  if (tokens > 0) rows.back() += state - SumOf(rows);
  return rows;
}

uint64_t SumOf(std::span<const uint64_t> rows) {
  return std::accumulate(rows.begin(), rows.end(), uint64_t{0});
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

void HashBackend::CheckNothingWrittenIsShared(auto Lane::* use) const {
  std::map<int64_t, int> uses;
  for (const std::optional<Lane>& lane : lanes_) {
    if (!lane) continue;
    for (const auto place : (*lane.*use).read) ++uses[static_cast<int64_t>(place)];
    for (const auto place : (*lane.*use).written) ++uses[static_cast<int64_t>(place)];
  }
  for (const std::optional<Lane>& lane : lanes_) {
    if (!lane) continue;
    for (const auto place : (*lane.*use).written) EXPECT_EQ(uses[static_cast<int64_t>(place)], 1);
  }
}

void HashBackend::Start(int lane, Job job) {
  EXPECT_FALSE(lanes_.at(lane)) << "lane " << lane << " is busy";
  if (const auto* batch = std::get_if<BatchJob>(&job)) CheckBatch(*batch);
  SlotUse slots = SlotsOf(job);
  PageUse pages = PagesOf(job);
  // Hopper's attention would read any other page from the wrong place, and report no error.
  for (const Page page : pages.written) EXPECT_EQ(static_cast<int64_t>(page) % kSlotAlignment, 0);
  // A batch that runs ahead takes over what it shares with the previous one.
  if (const auto* batch = std::get_if<BatchJob>(&job); batch != nullptr && batch->after_lane) {
    Lane& previous = lanes_.at(*batch->after_lane).value();
    EXPECT_FALSE(previous.page_tables.empty()) << "it is not near its end";
    previous.slots.Drop(slots);
    previous.pages.Drop(pages);
  }
  lanes_[lane] = {.job = std::move(job), .slots = std::move(slots), .pages = std::move(pages)};
  CheckNothingWrittenIsShared(&Lane::slots);
  CheckNothingWrittenIsShared(&Lane::pages);
}

HashBackend::SlotUse HashBackend::SlotsOf(const Job& job) {
  if (const auto* out = std::get_if<ExportJob>(&job)) return {.read = SlotsIn(out->states)};
  if (const auto* in = std::get_if<ImportJob>(&job)) return {.written = SlotsIn(in->states)};
  if (const auto* fork = std::get_if<ForkJob>(&job)) return {{fork->from}, {fork->to}};
  SlotUse use;
  for (const TokenRun& run : std::get<BatchJob>(job).runs) {
    if (run.write_slot != kNoSlot) use.written.push_back(run.write_slot);
    if (run.read_slot != run.write_slot) use.read.push_back(run.read_slot);
    for (const Checkpoint& checkpoint : run.checkpoints) use.written.push_back(checkpoint.slot);
  }
  return use;
}

HashBackend::PageUse HashBackend::PagesOf(const Job& job) {
  PageUse use;
  const auto add_copies = [&](const std::vector<PageCopy>& copies) {
    for (const PageCopy& copy : copies) use.read.push_back(copy.from);
  };
  if (const auto* out = std::get_if<ExportJob>(&job)) {
    for (const PageTransfer& transfer : out->pages) use.read.push_back(transfer.page);
  } else if (const auto* in = std::get_if<ImportJob>(&job)) {
    for (const PageTransfer& transfer : in->pages) use.written.push_back(transfer.page);
  } else if (const auto* fork = std::get_if<ForkJob>(&job)) {
    add_copies(fork->copies);
    for (const PageCopy& copy : fork->copies) use.written.push_back(copy.to);
  } else {
    add_copies(std::get<BatchJob>(job).copies);
    for (const TokenRun& run : std::get<BatchJob>(job).runs) {
      for (int64_t page = 0; page < std::ssize(run.pages); ++page) {
        (page < run.position / kPageTokens ? use.read : use.written).push_back(run.pages[page]);
      }
    }
  }
  return use;
}

std::optional<int> HashBackend::AwaitedBy(int lane) const {
  const auto* batch = std::get_if<BatchJob>(&lanes_.at(lane).value().job);
  return batch != nullptr ? batch->after_lane : std::nullopt;
}

bool HashBackend::NearsEnd(int lane) {
  Lane& busy = lanes_.at(lane).value();
  auto* batch = std::get_if<BatchJob>(&busy.job);
  if (batch == nullptr || !models_[batch->model].network || batch->after_lane ||
      std::ranges::count(batch->runs, Phase::kPrefill, &TokenRun::phase) > 0) {
    return false;
  }
  if (!busy.page_tables.empty()) return true;
  for (TokenRun& run : batch->runs) {
    run.pages = busy.page_tables.emplace_back(run.pages.begin(), run.pages.end());
  }
  return true;
}

std::optional<absl::StatusOr<JobTimes>> HashBackend::Poll(int lane) {
  if (AwaitedBy(lane) || ++lanes_.at(lane).value().polls < polls_per_job_) return std::nullopt;
  const Lane ended = *std::exchange(lanes_[lane], std::nullopt);
  const bool broken = broken_.exchange(false);
  if (!broken) std::visit([this](const auto& kind) { Run(kind); }, ended.job);
  PassDrawsAhead(lane, broken);
  if (broken) return absl::InternalError("broken on purpose");
  return JobTimes{.copy = absl::Microseconds(1), .kernel = absl::Microseconds(2)};
}

// The draws are copied, since their memory goes back to the scheduler.
void HashBackend::PassDrawsAhead(int lane, bool broken) {
  for (std::optional<Lane>& other : lanes_) {
    auto* batch = other ? std::get_if<BatchJob>(&other->job) : nullptr;
    if (batch == nullptr || batch->after_lane != lane) continue;
    batch->after_lane.reset();
    for (TokenRun& run : batch->runs) {
      run.drawn = &other->draws.emplace_back(broken ? ScoredToken{kUnscored} : *run.drawn);
    }
  }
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
    EXPECT_EQ(run.drawn != nullptr, job.after_lane.has_value());
    EXPECT_FALSE(job.after_lane && run.draws.masks != nullptr);
  }
  EXPECT_LE(bytes, limits_.max_batch_bytes);
  if (!model.network) return;
  EXPECT_LE(tokens, limits_.max_batch_tokens);
  for (int lane = 0; lane < std::ssize(lanes_); ++lane) {
    const auto* other = lanes_[lane] ? std::get_if<BatchJob>(&lanes_[lane]->job) : nullptr;
    EXPECT_EQ(other != nullptr && other->model == job.model, job.after_lane == lane);
  }
}

void HashBackend::Run(const BatchJob& job) {
  Copy(job.copies);
  for (const TokenRun& run : job.runs) Run(job.model, run);
}

Words HashBackend::TokensOf(const TokenRun& run, uint64_t state) const {
  if (run.drawn != nullptr) return {static_cast<uint64_t>(run.drawn->token.id)};
  if (run.ids.empty()) return LoadWords(run.input, run.num_tokens);
  Words tokens(run.ids.begin(), run.ids.end());
  for (int guess = 0; guess < run.head_guesses; ++guess) {
    AdvanceHash(state, {tokens.back()});
    const Position position = Position{} + run.position + guess + 1;
    const int32_t right = DrawToken(state, position, run.draws.sampling, run.draws.seed).id;
    run.guesses[guess] = std::cmp_less(state % 100, head_accuracy_percent) ? right : right + 1;
    tokens.push_back(run.guesses[guess]);
  }
  return tokens;
}

void HashBackend::Run(int model, const TokenRun& run) {
  if (run.drawn != nullptr && run.drawn->token.id == kNoToken) return;
  const uint64_t before = Load(model, run.read_slot, run.rewind);
  const auto position = static_cast<uint64_t>(run.position);
  EXPECT_EQ(LengthOf(run.read_slot, run.rewind), position);
  uint64_t state = before;
  Words states = AdvanceHash(state, TokensOf(run, before));
  ASSERT_EQ(std::ssize(states), run.num_tokens);
  std::ranges::copy(ReadoutOf(states, run.readout), reinterpret_cast<char*>(run.output));
  if (models_[model].page_bytes > 0) UpdateRows(run, before, states);

  states.insert(states.begin(), before);  // So it has the state after each count of tokens.
  for (const auto [tokens, slot] : run.checkpoints) {
    Store(model, slot, states.at(tokens), position + tokens);
  }
  for (int draw = 0; draw < run.draws.count; ++draw) {
    const int tokens = run.num_tokens - run.draws.count + 1 + draw;
    run.draws.output[draw].token = DrawToken(states.at(tokens), Position{} + run.position + tokens,
                                             run.draws.sampling, run.draws.seed);
    if (run.position + tokens == failing_position) run.draws.output[draw].token = kUnscored;
  }
  if (run.write_slot != kNoSlot) Store(model, run.write_slot, state, position + run.num_tokens);
  states.pop_back();
  if (run.draft) drafts_[run.write_slot] = std::move(states);
}

void HashBackend::UpdateRows(const TokenRun& run, uint64_t before, const Words& states) {
  if (run.position + run.num_tokens == 0) return;
  ASSERT_GE(std::ssize(run.pages), PagesFor(run.position + run.num_tokens));
  EXPECT_EQ(SumOfRows(run, run.position), before) << "the pages do not go with the slot";
  int64_t position = run.position;
  for (const uint64_t state : states) RowOf(run, position++) = state - std::exchange(before, state);
}

uint64_t HashBackend::SumOfRows(const TokenRun& run, int64_t position) {
  uint64_t sum = 0;
  for (int64_t first = 0; first < position; first += kPageTokens) {
    sum += SumOf(std::span(&RowOf(run, first), std::min<int64_t>(kPageTokens, position - first)));
  }
  return sum;
}

// In host memory a state is the hash before each token of its draft, and then the hash after all.
void HashBackend::Run(const ExportJob& job) {
  for (const auto& [slot, state, rewind, draft_tokens, position] : job.states) {
    EXPECT_EQ(LengthOf(slot, rewind), static_cast<uint64_t>(position));
    Words words;
    for (int back = draft_tokens; back >= 0; --back) {
      words.push_back(Load(job.model, slot, rewind + back));
    }
    StoreWords(words, state);
  }
  for (const auto& [page, host] : job.pages) std::memcpy(host, WordsOf(page).data(), kPageBytes);
}

void HashBackend::Run(const ImportJob& job) {
  for (const auto& [slot, state, rewind, draft_tokens, position] : job.states) {
    Words words = LoadWords(state, draft_tokens + 1);
    Store(job.model, slot, words.back(), position);
    words.pop_back();
    drafts_[slot] = std::move(words);
  }
  for (const auto& [page, host] : job.pages) std::memcpy(WordsOf(page).data(), host, kPageBytes);
}

void HashBackend::Run(const ForkJob& job) {
  Store(job.model, job.to, Load(job.model, job.from, job.rewind), LengthOf(job.from, job.rewind));
  Copy(job.copies);
}

void HashBackend::Copy(std::span<const PageCopy> copies) {
  for (const auto& [from, to] : copies) std::ranges::copy(WordsOf(from), WordsOf(to).begin());
}

std::span<uint64_t> HashBackend::WordsOf(Page page) {
  const int64_t first = static_cast<int64_t>(page) / kWordBytes;
  return {&pool_.at(first), &pool_.at(first + kPageTokens - 1) + 1};
}

uint64_t& HashBackend::RowOf(const TokenRun& run, int64_t position) {
  return WordsOf(run.pages[position / kPageTokens])[position % kPageTokens];
}

std::span<uint64_t> HashBackend::WordsOf(int model, Slot slot) {
  const int64_t first = static_cast<int64_t>(slot) / kWordBytes;
  const int64_t count = models_.at(model).slot_bytes / kWordBytes;
  return {&pool_.at(first), &pool_.at(first + count - 1) + 1};
}

uint64_t HashBackend::Load(int model, Slot slot, int32_t rewind) {
  if (rewind != 0) {
    const Words& draft = drafts_[slot];
    if (rewind > 0 && rewind <= std::ssize(draft)) return draft[draft.size() - rewind];
    ADD_FAILURE() << "a rewind of " << rewind << " in a draft of " << draft.size();
  }
  if (slot == kNoSlot) return 0;
  const std::span<uint64_t> words = WordsOf(model, slot);
  EXPECT_EQ(std::ranges::count(words, words.front()), std::ssize(words)) << "slots overlap";
  return words.front();
}

void HashBackend::Store(int model, Slot slot, uint64_t state, uint64_t length) {
  std::ranges::fill(WordsOf(model, slot), state);
  drafts_.erase(slot);
  lengths_[slot] = length;
}

}  // namespace rondo::test
