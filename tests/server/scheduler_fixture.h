// For tests that drive a scheduler one step at a time.
#pragma once

#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "gtest/gtest.h"
#include "tests/server/rig.h"

namespace rondo::test {

inline constexpr int64_t kSlotBytes = 256;
inline constexpr int kSlice = 64;

inline constexpr int kUnsliced = 4 * kSlice;  // Model 1's shortest_unsliced.
inline constexpr int kLanguageModel = 2;      // Its slots are twice the size.

inline Words Tokens(int count) {
  Words tokens(count);
  std::iota(tokens.begin(), tokens.end(), 1);
  return tokens;
}

class SchedulerTest : public testing::Test {
 protected:
  using Call = std::shared_ptr<RecordedCall>;

  // Made on first use, so that a test can set the limits first.
  Rig& rig() {
    if (!rig_) {
      std::vector models(2, HashModel(kSlotBytes, kSlice, spares_));
      models[1].shortest_unsliced = kUnsliced;
      models.resize(model_count_, HashLanguageModel(2 * kSlotBytes, kSlice, spares_));
      adjust_(models);
      for (ModelPlan& model : models) model.restore_slots = restore_slots_;
      rig_.emplace(
          Scheduler::Options{
              .models = models, .limits = limits_, .quotas = quotas_, .in_fleet = in_fleet_},
          has_disk_);
    }
    return *rig_;
  }

  // What a correct client would send next.
  Append Next(const std::string& id, int model = 0) {
    const SessionKey key{.model = model, .id = id, .owner = owner_};
    const Answer session = rig().scheduler().Describe(key);
    return {.session = key,
            .open = session.refusal.has_value(),
            .epoch = session.epoch,
            .position = session.position + session.queued_tokens,
            .request_id = absl::StrCat(++requests_)};
  }

  Call Send(const Append& append, int tokens) {
    return rig().Submit({rig().Stage(append, Tokens(tokens))});
  }
  Call Send(const std::string& id, int tokens, int model = 0) {
    return Send(Next(id, model), tokens);
  }

  Call SendDraft(const std::string& id, int tokens) {
    Append append = Next(id);
    append.draft = true;
    return Send(append, tokens);
  }

  Append Rewinding(const std::string& id, int64_t rewind) {
    Append append = Next(id);
    append.rewind = rewind;
    return append;
  }

  Answer Describe(const std::string& id, int model = 0) {
    return rig().scheduler().Describe({model, id, owner_});
  }
  SchedulerStats::TierUse UseOf(Tier tier) {
    return rig().scheduler().CollectStats().tiers[static_cast<int>(tier)];
  }
  auto Close(const std::string& id) { return rig().Ask(rondo::Close{{0, id, owner_}}); }

  // For example "decode 0: 1 8", for model 0 and two runs, or "import 0: 4" for four states.
  std::string Start(int lane) {
    const std::optional<Job> job = rig().Start(lane);
    if (!job) return "nothing";
    if (std::holds_alternative<ForkJob>(*job)) return "fork";
    if (const auto* in = std::get_if<ImportJob>(&*job)) {
      return absl::StrCat("import ", in->model, ": ", in->states.size());
    }
    if (const auto* out = std::get_if<ExportJob>(&*job)) {
      return absl::StrCat("export ", out->model, ": ", out->states.size());
    }
    const auto& batch = std::get<BatchJob>(*job);
    std::string text = absl::StrCat(batch.runs[0].phase == Phase::kDecode ? "decode " : "prefill ",
                                    batch.model, ":");
    for (const TokenRun& run : batch.runs) absl::StrAppend(&text, " ", run.num_tokens);
    return text;
  }

  std::string RunOne() {
    std::string job = Start(0);
    if (job != "nothing") rig().Finish(0);
    return job;
  }

  std::vector<std::string> RunAll() {
    std::vector<std::string> jobs;
    for (std::string job = RunOne(); job != "nothing"; job = RunOne()) jobs.push_back(job);
    return jobs;
  }

  // Like RunAll, but also runs the disk's jobs, which each end with `fate`.
  void RunUntilIdle(FakeDisk::Fate fate = FakeDisk::Fate::kSucceed) {
    for (RunAll(); rig().StartDiskJobs() > 0; RunAll()) rig().FinishDiskJob(0, fate);
    EXPECT_TRUE(rig().scheduler().idle());
  }

  auto Fork(const std::string& parent, const std::string& child) {
    const Append next = Next(parent);
    return rig().Ask(rondo::Fork{next.session, next.epoch, next.position, next.request_id, child});
  }

  void StopAndRestart() {
    rig().scheduler().StopAdmitting(rig().now);
    RunUntilIdle();
    rig().scheduler().SaveAll(rig().now);
    RunUntilIdle();
    rig().Restart(/*after_clean_stop=*/true, Epoch{1});
  }

  static std::optional<Reason> Result(const Call& call) {
    EXPECT_TRUE(call->answered);
    return ReasonOf(call->outcomes[0].answer);
  }

  static std::string Message(const Call& call) {
    return call->outcomes[0].answer.refusal.value().message;
  }

  Limits limits_{.state_pool_bytes = 64 * kSlotBytes,
                 .idle_timeout = absl::Seconds(10),
                 .save_interval = absl::InfiniteDuration(),
                 .staging_bytes = 1 << 16,
                 .transfer_bytes = 1024};
  std::function<void(std::vector<ModelPlan>&)> adjust_ = [](auto&) {};
  Quotas quotas_;
  int model_count_ = 2;
  int spares_ = 4;
  int restore_slots_ = 0;
  bool has_disk_ = false;
  bool in_fleet_ = false;
  std::string owner_;  // Of the sessions that the helpers name.

 private:
  std::optional<Rig> rig_;
  int requests_ = 0;
};

}  // namespace rondo::test
