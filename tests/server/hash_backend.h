// A back end whose state is an order-sensitive hash of 8-byte tokens, and whose output for a token
// is the state after it. A step that is lost, doubled or run on the wrong slot shows exactly.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/backend/backend.h"
#include "server/backend/model_plan.h"
#include "server/backend/staging.h"
#include "server/base/limits.h"
#include "server/core/generate.h"
#include "server/core/request.h"

namespace rondo {

inline bool operator==(const SampledToken& one, const SampledToken& other) {
  return one.id == other.id && one.log_probability == other.log_probability;
}

}  // namespace rondo

namespace rondo::test {

using Words = std::vector<uint64_t>;

inline constexpr int64_t kWordBytes = sizeof(uint64_t);

// Moves `state` over the tokens, and returns their outputs. A new session's state is 0.
Words AdvanceHash(uint64_t& state, const Words& tokens);

// The bytes that a readout returns: every output, none, only the last (kLastLogits), or four bytes
// of each (kLogProbabilities).
std::string ReadoutOf(const Words& outputs, Readout readout);

// The token that is sampled after a state. Its id is below kVocabulary and as good as random,
// unless the sampling is kRepetitive: then it mostly follows from the position.
inline constexpr int kVocabulary = 16;
inline constexpr Sampling kRepetitive{.top_k = 1};
SampledToken DrawToken(uint64_t state, Position position, const Sampling& sampling, uint64_t seed);

// The first `count` that a generation draws after a prompt.
std::vector<SampledToken> DrawTokens(const Words& prompt, const GenerateSettings& settings,
                                     int64_t count);

// Models for this back end.
ModelPlan HashModel(int64_t slot_bytes, int64_t slice_tokens, int64_t prefill_slots);
ModelPlan HashLanguageModel(int64_t slot_bytes, int64_t slice_tokens, int64_t prefill_slots);

// With pages, the hash is not in the slot alone: a page has a word for each token, which is what
// that token added to the hash. A run checks that its rows add up to its slot, and so notices any
// row that is stale or another session's.
inline constexpr int64_t kPageBytes = kPageTokens * kWordBytes;
ModelPlan WithPages(ModelPlan model, int64_t max_context_tokens);

// Rows for a state that is to be imported, and the hash that any rows add up to.
Words RowsFor(uint64_t state, int64_t tokens);
uint64_t SumOf(std::span<const uint64_t> rows);

// Room for the tokens and their outputs, or null if `staging` is full.
std::shared_ptr<Payload> StageWords(Staging& staging, const Words& tokens,
                                    Readout readout = Readout::kOutput);

Words ReadWords(Payload& payload);

// Fails the test if its caller breaks the contract of Backend. It must be polled.
class HashBackend final : public Backend {
 public:
  // A job takes effect, and ends, when it is polled for the `polls_per_job`th time.
  HashBackend(std::vector<ModelPlan> models, const Limits& limits, int polls_per_job);

  // The next job to end fails. On any thread.
  void Break() { broken_ = true; }

  // Forgets its jobs and its states, as a new process would have.
  void Reset();

  std::string DescribeDevice() const override { return "hash"; }
  std::string DescribeKernel(int /*model*/, Phase /*phase*/) const override { return "hash"; }
  std::span<std::byte> staging() const override { return staging_; }
  bool WakeOnCompletion(std::function<void()> /*wake*/) override { return false; }
  void Start(int lane, Job job) override;
  bool NearsEnd(int lane) override;
  std::optional<absl::StatusOr<JobTimes>> Poll(int lane) override;

  // The lane whose job must end before this lane's can, if there is one.
  std::optional<int> AwaitedBy(int lane) const;

  int head_accuracy_percent = 70;
  std::optional<int64_t> failing_position;  // A draw after so many tokens gives kNoToken.

 private:
  template <typename Place>
  struct Use {
    void Drop(const Use& other) {
      for (const Place place : other.read) std::erase(written, place);
      for (const Place place : other.written) std::erase(written, place);
    }

    std::vector<Place> read;
    std::vector<Place> written;
  };
  using PageUse = Use<Page>;
  using SlotUse = Use<Slot>;

  struct Lane {
    Job job;
    SlotUse slots;
    PageUse pages;
    int polls = 0;
    std::vector<std::vector<Page>> page_tables;  // The runs' own, once the job NearsEnd.
    std::deque<ScoredToken> draws;
  };

  static SlotUse SlotsOf(const Job& job);
  static PageUse PagesOf(const Job& job);
  void CheckNothingWrittenIsShared(auto Lane::* use) const;
  void CheckBatch(const BatchJob& job) const;
  void Run(const BatchJob& job);
  void PassDrawsAhead(int lane, bool broken);
  void Run(int model, const TokenRun& run);
  Words TokensOf(const TokenRun& run, uint64_t state) const;
  void Run(const ExportJob& job);
  void Run(const ImportJob& job);
  void Run(const ForkJob& job);

  std::span<uint64_t> WordsOf(Page page);
  uint64_t& RowOf(const TokenRun& run, int64_t position);
  uint64_t SumOfRows(const TokenRun& run, int64_t position);
  void Copy(std::span<const PageCopy> copies);
  void UpdateRows(const TokenRun& run, uint64_t before, const Words& states);

  // A state fills its slot, so that slots which overlap spoil each other.
  std::span<uint64_t> WordsOf(int model, Slot slot);
  uint64_t Load(int model, Slot slot, int32_t rewind);
  void Store(int model, Slot slot, uint64_t state, uint64_t length);
  // To check each job's position, by which a real back end indexes a sliding window.
  uint64_t LengthOf(Slot slot, int32_t rewind) { return lengths_[slot] - rewind; }

  const std::vector<ModelPlan> models_;
  const Limits limits_;
  const int polls_per_job_;
  Words pool_;
  std::map<Slot, Words> drafts_;  // The state before each token of a slot's open draft.
  std::map<Slot, uint64_t> lengths_;
  mutable std::vector<std::byte> staging_;
  std::vector<std::optional<Lane>> lanes_;
  std::atomic<bool> broken_ = false;
};

}  // namespace rondo::test
