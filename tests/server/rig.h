#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <memory>
#include <optional>
#include <ostream>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "server/backend/staging.h"
#include "server/core/scheduler.h"
#include "tests/server/fake_disk.h"
#include "tests/server/hash_backend.h"

namespace rondo {

inline void PrintTo(Reason reason, std::ostream* out) { *out << NameOf(reason); }

namespace test {

inline std::optional<Reason> ReasonOf(const Answer& answer) {
  return answer.refusal ? std::optional(answer.refusal->reason) : std::nullopt;
}

struct RecordedCall final : AppendCall {
  void OnAnswered() override {
    EXPECT_FALSE(std::exchange(answered, true)) << "answered twice";
    for (const AppendOutcome& outcome : outcomes) {
      if (outcome.payload != nullptr) outcome.payload->ReadOutput();
    }
  }

  bool GoneAt(absl::Time now) const { return cancelled || now >= deadline; }

  bool answered = false;
  bool cancelled = false;
};

struct RecordedGeneration final : GenerateCall {
  void OnPromptCommitted(const AppendTimes& /*times*/) override { prompt_committed = true; }

  void OnTokens(const GeneratedTokens& report) override {
    EXPECT_FALSE(answer) << "tokens after the end";
    tokens.insert(tokens.end(), report.tokens.begin(), report.tokens.end());
    position = report.position;
    if (report.latency) latencies.push_back(*report.latency);
  }

  void OnEnded(Answer last, FinishReason reason) override {
    EXPECT_FALSE(std::exchange(answer, std::move(last))) << "ended twice";
    finish = reason;
  }

  bool GoneAt(absl::Time now) const { return cancelled || now >= deadline; }

  bool prompt_committed = false;
  std::vector<SampledToken> tokens;
  Position position{};
  std::vector<absl::Duration> latencies;
  std::optional<Answer> answer;
  FinishReason finish = FinishReason::kUnfinished;
  int64_t acknowledged = 0;
  bool cancelled = false;
};

// The result of a request that is neither an append nor a generation.
struct Recorded {
  std::optional<Answer> answer;
  uint64_t state = 0;  // For an export: the hash, and the contents of the pages in this part.
  Words rows;
};

// A scheduler, a HashBackend and perhaps a FakeDisk, with the test in the engine's place: it owns
// the clock, and says when each job starts and ends.
class Rig {
 public:
  Rig(Scheduler::Options options, bool has_disk)
      : limits(options.limits),
        backend(options.models, limits, /*polls_per_job=*/1),
        staging(backend.staging().first(limits.staging_bytes)),
        transfers(backend.staging().subspan(limits.staging_bytes, limits.transfer_bytes)),
        options_(std::move(options)),
        has_disk_(has_disk) {
    options_.memory = backend.staging().subspan(limits.staging_bytes + limits.transfer_bytes);
    Restart(/*after_clean_stop=*/true, options_.first_epoch);
  }

  Scheduler& scheduler() { return *scheduler_; }

  // Replaces the scheduler, as a new process would. Only what is on the disk survives.
  void Restart(bool after_clean_stop, Epoch first_epoch) {
    if (scheduler_ && !options_.in_fleet) {
      std::ranges::move(scheduler_->TakeTombstones(), std::back_inserter(disk.tombstones));
    }
    scheduler_.reset();
    backend.Reset();
    std::ranges::fill(options_.memory, std::byte{0xee});
    options_.first_epoch = first_epoch;
    if (has_disk_) options_.folder = disk.Reopen(after_clean_stop);
    scheduler_.emplace(options_, now);
  }

  // Gives the append its payload, or refuses it as the RPC layer does when staging memory is full.
  Append Stage(Append append, const Words& tokens) {
    append.tokens = std::ssize(tokens);
    if (!append.refusal) append.payload = StageWords(staging, tokens, append.readout);
    if (!append.refusal && !append.payload) append.refusal = Refuse(Reason::kOverloaded, "staging");
    return append;
  }

  std::shared_ptr<RecordedCall> Submit(std::vector<Append> appends,
                                       absl::Duration timeout = absl::InfiniteDuration()) {
    auto call = std::make_shared<RecordedCall>();
    call->appends = std::move(appends);
    call->deadline = now + timeout;
    scheduler_->Submit(call, now);
    return call;
  }

  std::shared_ptr<RecordedGeneration> Generate(Append staged_prompt, GenerateSettings settings,
                                               int64_t skip_tokens = 0,
                                               absl::Duration timeout = absl::InfiniteDuration()) {
    auto call = std::make_shared<RecordedGeneration>();
    call->prompt = std::move(staged_prompt);
    call->settings = std::move(settings);
    call->skip_tokens = skip_tokens;
    call->deadline = now + timeout;
    scheduler_->Submit(call, now);
    return call;
  }

  void Acknowledge(RecordedGeneration& call) {
    const int64_t tokens = std::ssize(call.tokens);
    scheduler_->Acknowledge(call, tokens - std::exchange(call.acknowledged, tokens), now);
  }

  void Cancel(auto& call) {
    call.cancelled = true;
    scheduler_->Cancel(call, now);
  }

  // For a request that has an `on_answered`.
  std::shared_ptr<Recorded> Ask(auto request) {
    auto result = std::make_shared<Recorded>();
    request.on_answered = [result](Answer answer) { result->answer = std::move(answer); };
    scheduler_->Submit(std::move(request), now);
    return result;
  }

  // The first part of an export, unless `part` names a later one.
  std::shared_ptr<Recorded> SubmitExport(const SessionKey& key, Export part = {}) {
    auto result = std::make_shared<Recorded>();
    part.session = key;
    if (part.pages.count == 0) part.state = transfers.Allocate(kWordBytes);
    const int64_t pages = part.state ? kMaxTailPages : part.pages.count;
    if (HasPages(key)) part.pages.bytes = transfers.Allocate(pages * kPageBytes);
    part.on_answered = [=, state = part.state, rows = part.pages.bytes](Answer answer) {
      if (state) std::memcpy(&result->state, state.get(), kWordBytes);
      if (rows) {
        result->rows.resize(pages * kPageTokens);
        std::memcpy(result->rows.data(), rows.get(), pages * kPageBytes);
      }
      result->answer = std::move(answer);
    };
    scheduler_->Submit(std::move(part), now);
    return result;
  }

  // Fills in the pages that `part` names, and the state too if those are the last pages.
  std::shared_ptr<Recorded> SubmitImport(Import part, uint64_t state) {
    PageRange& pages = part.pages;
    const PageCounts all = ModelOf(part.session).PagesAt(part.position);
    if (pages.count > 0) {
      Words rows = RowsFor(state, static_cast<int64_t>(part.position));
      rows.resize(all.held * kPageTokens);
      pages.bytes = transfers.Allocate(pages.count * kPageBytes);
      std::memcpy(pages.bytes.get(), &rows[pages.first * kPageTokens], pages.count * kPageBytes);
    }
    if (pages.first + pages.count == all.held) {
      part.state = transfers.Allocate(kWordBytes);
      std::memcpy(part.state.get(), &state, kWordBytes);
    }
    return Ask(std::move(part));
  }

  const ModelPlan& ModelOf(const SessionKey& key) const { return options_.models[key.model]; }
  bool HasPages(const SessionKey& key) const { return ModelOf(key).page_bytes > 0; }

  std::optional<Job> Start(int lane) {
    std::optional<Job> job = scheduler_->Start(lane, now);
    if (job) backend.Start(lane, *job);
    return job;
  }

  std::optional<Job> StartAhead(int lane) {
    std::optional<Job> job;
    for (int other = 0; !job && other < limits.lanes; ++other) {
      if (scheduler_->lane_busy(other) && backend.NearsEnd(other)) {
        job = scheduler_->StartAhead(lane, other, now);
      }
    }
    if (job) backend.Start(lane, *job);
    return job;
  }

  void Finish(int lane) { scheduler_->Finish(lane, backend.Poll(lane).value(), now); }

  // Returns how many disk jobs are then in flight.
  size_t StartDiskJobs() {
    for (DiskJob& job : scheduler_->TakeDiskJobs()) disk.Start(std::move(job));
    return disk.jobs.size();
  }

  void FinishDiskJob(size_t index, FakeDisk::Fate fate) {
    const auto [key, status] = disk.Finish(index, fate);
    scheduler_->FinishDiskJob(key, status, now);
  }

  const Limits limits;
  absl::Time now;
  HashBackend backend;
  FakeDisk disk;
  Staging staging;
  Staging transfers;

 private:
  Scheduler::Options options_;
  const bool has_disk_;
  std::optional<Scheduler> scheduler_;
};

}  // namespace test
}  // namespace rondo
