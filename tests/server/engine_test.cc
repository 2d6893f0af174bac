// The engine with real threads around it. These are the tests that ThreadSanitizer runs.

#include "server/engine/engine.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "server/backend/cpu/cpu_backend.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/server/hash_backend.h"
#include "tests/server/rig.h"
#include "tests/support/random_operator.h"

namespace rondo::test {
namespace {

constexpr int kClients = 6;

struct BlockingCall final : AppendCall {
  void OnAnswered() override { answered.set_value(); }
  std::promise<void> answered;
};

// One session, used by one thread.
class Client {
 public:
  Client(Engine& engine, std::string id) : engine_(engine), key_{0, std::move(id)} {}

  std::shared_ptr<BlockingCall> Send(int64_t tokens, std::shared_ptr<Payload> payload) {
    auto call = std::make_shared<BlockingCall>();
    call->appends.push_back({.session = key_,
                             .open = epoch_ == Epoch{},
                             .epoch = epoch_,
                             .position = position_,
                             .request_id = absl::StrCat(commits_),
                             .tokens = tokens,
                             .payload = std::move(payload)});
    engine_.Post([call](Scheduler& scheduler, absl::Time now) { scheduler.Submit(call, now); });
    return call;
  }

  std::shared_ptr<BlockingCall> Send(const Words& tokens) {
    return Send(std::ssize(tokens), StageWords(engine_.append_staging(), tokens));
  }

  std::shared_ptr<BlockingCall> Send(const Tokens& tokens, const OperatorSpec& spec) {
    const int64_t input_bytes = std::ssize(tokens.records());
    const int64_t output_bytes = tokens.count() * OutputBytesPerToken(spec);
    const Lease lease = engine_.append_staging().Allocate(input_bytes + output_bytes);
    std::ranges::copy(tokens.records(), lease.get());
    const std::span output(lease.get() + input_bytes, output_bytes);
    return Send(tokens.count(), std::make_shared<Payload>(lease, lease.get(), output));
  }

  // Adopts the session's epoch and position, if it exists.
  void CatchUp() {
    std::promise<Answer> promise;
    std::future<Answer> future = promise.get_future();
    engine_.Post([this, promise = std::move(promise)](Scheduler& scheduler, absl::Time) mutable {
      promise.set_value(scheduler.Describe(key_));
    });
    const Answer answer = future.get();
    EXPECT_FALSE(answer.rolled_back);
    epoch_ = answer.epoch;
    position_ = answer.position;
    commits_ = static_cast<int>(position_);
  }

  AppendOutcome Await(const std::shared_ptr<BlockingCall>& call) {
    call->answered.get_future().wait();
    const AppendOutcome& outcome = call->outcomes.front();
    if (outcome.payload != nullptr) {
      outcome.payload->ReadOutput();
      epoch_ = outcome.answer.epoch;
      position_ = outcome.answer.position;
      ++commits_;
    }
    return outcome;
  }

 private:
  Engine& engine_;
  const SessionKey key_;
  Epoch epoch_{};
  Position position_{};
  int commits_ = 0;
};

void RunClients(const std::function<void(int)>& run) {
  std::vector<std::jthread> threads(kClients);
  for (int index = 0; index < kClients; ++index) threads[index] = std::jthread(run, index);
}

class EngineTest : public testing::Test {
 protected:
  void StartEngine() {
    auto backend = std::make_unique<HashBackend>(options_.models, options_.limits, 3);
    backend_ = backend.get();
    engine_.emplace(std::move(backend), options_);
  }

  Engine::Options options_{
      .models = {HashModel(256, 16, 2)},
      .limits = {.state_pool_bytes = 4096, .staging_bytes = kMiB, .transfer_bytes = 1024}};
  HashBackend* backend_ = nullptr;
  std::optional<Engine> engine_;
};

TEST_F(EngineTest, RunsEachStepOfALoneGenerationAheadButTheFirst) {
  constexpr int kTokens = 20;
  struct BlockingGeneration final : GenerateCall {
    void OnPromptCommitted(const AppendTimes& /*times*/) override {}
    void OnTokens(const GeneratedTokens& report) override { tokens.push_back(report.tokens[0]); }
    void OnEnded(Answer /*answer*/, FinishReason /*reason*/) override { ended.set_value(); }
    std::vector<SampledToken> tokens;
    std::promise<void> ended;
  };
  int batches_ahead = 0;
  options_.models = {HashLanguageModel(256, 16, 2)};
  options_.on_batch = [&](const BatchJob& batch) { batches_ahead += batch.after_lane.has_value(); };
  StartEngine();

  const Words prompt = {1, 2, 3};
  const auto call = std::make_shared<BlockingGeneration>();
  call->prompt = {.session = {0, "a"}, .open = true, .request_id = "1"};
  call->prompt.tokens = std::ssize(prompt);
  call->prompt.readout = Readout::kNone;
  call->prompt.payload = StageWords(engine_->append_staging(), prompt, Readout::kNone);
  call->settings.max_tokens = kTokens;
  const std::future<void> ended = call->ended.get_future();
  engine_->Post([call](Scheduler& scheduler, absl::Time now) { scheduler.Submit(call, now); });
  ended.wait();
  EXPECT_EQ(call->tokens, DrawTokens(prompt, {}, kTokens));
  EXPECT_EQ(batches_ahead, kTokens - 1);
}

TEST_F(EngineTest, ThreadsThatCancelAndRetryGetEveryStepOnce) {
  StartEngine();
  RunClients([&](int index) {
    Client client(*engine_, absl::StrCat(index));
    std::mt19937_64 random(index);
    uint64_t state = 0;
    for (int step = 0; step < 100; ++step) {
      Words tokens(1 + random() % (step % 4 == 0 ? 60 : 4));
      std::ranges::generate(tokens, std::ref(random));
      const auto first = client.Send(tokens);
      engine_->Post(
          [first](Scheduler& scheduler, absl::Time now) { scheduler.Cancel(*first, now); });
      const AppendOutcome outcome = client.Await(client.Send(tokens));
      ASSERT_EQ(ReasonOf(outcome.answer), std::nullopt);
      ASSERT_EQ(ReadWords(*outcome.payload), AdvanceHash(state, tokens));
    }
  });
  EXPECT_THAT(engine_->CollectStats().sessions, testing::ElementsAre(kClients));
  EXPECT_EQ(engine_->append_staging().used_bytes(), 0);
}

TEST_F(EngineTest, DrainWaitsForAcceptedWorkAndThenRefuses) {
  StartEngine();
  Client client(*engine_, "a");
  const auto accepted = client.Send(Words(kMaxDecodeTokens, 7));
  EXPECT_TRUE(engine_->Drain().ok());
  EXPECT_NE(accepted->outcomes.front().payload, nullptr);
  client.Await(accepted);
  EXPECT_EQ(ReasonOf(client.Await(client.Send({1})).answer), Reason::kShuttingDown);
}

TEST_F(EngineTest, ADeviceFailureReachesEveryClientAndIsReportedOnce) {
  std::atomic<int> reports = 0;
  options_.on_failure = [&] { ++reports; };
  StartEngine();
  RunClients([&](int index) {
    Client client(*engine_, absl::StrCat(index));
    std::optional<Reason> reason;
    for (int step = 0; !reason; ++step) {
      if (step == 20) backend_->Break();
      reason = ReasonOf(client.Await(client.Send(Words(1 + 8 * index, 1))).answer);
    }
    EXPECT_EQ(reason, Reason::kDeviceFailed);
  });
  EXPECT_EQ(engine_->Drain().message(), "the device failed: broken on purpose");
  EXPECT_EQ(reports, 1);
}

TEST_F(EngineTest, ASleepingEngineWakesToExpireASession) {
  options_.limits.idle_timeout = absl::Milliseconds(50);  // Far longer than an idle engine spins.
  std::promise<void> expired;
  options_.on_state_event = [&](const StateEvent& event) {
    if (event.kind == StateEvent::Kind::kExpire) expired.set_value();
  };
  StartEngine();
  Client client(*engine_, "a");
  client.Await(client.Send({1}));
  // Asking the engine would itself wake it.
  EXPECT_EQ(expired.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
  EXPECT_EQ(engine_->CollectStats().expired_sessions, 1);
}

// The outputs of a mix of prefills and decodes that depends only on `seed`.
std::string RunSession(Engine& engine, const OperatorSpec& spec, int seed) {
  Client client(engine, absl::StrCat(seed));
  client.CatchUp();
  std::string outputs;
  for (const int count : {150 + seed, 1, 1, 8, 0, 9, 1, 3, 70, 1}) {
    const Tokens tokens(spec, count, seed * 1000 + static_cast<int>(outputs.size()));
    const AppendOutcome outcome = client.Await(client.Send(tokens, spec));
    EXPECT_EQ(ReasonOf(outcome.answer), std::nullopt);
    if (outcome.payload != nullptr) outputs += outcome.payload->ReadOutput();
  }
  return outputs;
}

// With a folder, the device and the host tier each have room for one session.
Engine MakeCpuEngine(const Operator& op, int64_t slice_tokens, int lanes,
                     const std::optional<std::filesystem::path>& path = std::nullopt,
                     std::function<void(FleetJob)> start_fleet_job = nullptr) {
  ModelPlan plan = ModelPlan::Of(op);
  plan.slice_tokens = slice_tokens;
  plan.prefill_slots = 3;
  plan.restore_slots = kMinRestoreSlots;
  const int64_t slots = plan.prefill_slots + plan.restore_slots + (path ? 1 : kClients);
  const Limits limits{.state_pool_bytes = slots * plan.slot_bytes,
                      .host_tier_bytes = path ? plan.offloaded_bytes : 0,
                      .save_interval = absl::Milliseconds(1),
                      .staging_bytes = 4 * kMiB,
                      .transfer_bytes = kMiB,
                      .lanes = lanes,
                      .max_batch_bytes = 4 * kMiB};
  auto backend =
      MakeCpuBackend({.programs = {op},
                      .pool_bytes = limits.state_pool_bytes,
                      .staging_bytes = Engine::StagingBytes({&plan, 1}, limits, path.has_value()),
                      .lanes = lanes,
                      .max_batch_runs = kClients,
                      .max_batch_bytes = limits.max_batch_bytes});
  std::unique_ptr<Disk> disk;
  if (path) {
    Inventory inventory;
    auto folder = StateFolder::Open(*path, {{"model", "fingerprint", op}}, inventory);
    disk = std::make_unique<Disk>(std::move(folder).value(), std::move(inventory), Disk::Options{});
  }
  return {std::move(backend).value(),
          {.models = {plan}, .limits = limits, .start_fleet_job = std::move(start_fleet_job)},
          std::move(disk)};
}

TEST(CpuEngineTest, ConcurrentSessionsGetTheBitsThatTheyGetAloneAndUnsliced) {
  const Operator op = RandomOperator(MakeSpec(Family::kKda, DType::kBf16, 1, 2, 32, 16), 1);
  std::vector<std::string> concurrent(kClients);
  Engine busy = MakeCpuEngine(op, kChunkTokens, /*lanes=*/3);
  RunClients([&](int index) { concurrent[index] = RunSession(busy, op.spec, index); });

  Engine quiet = MakeCpuEngine(op, 1024, /*lanes=*/1);
  for (int index = 0; index < kClients; ++index) {
    EXPECT_TRUE(RunSession(quiet, op.spec, index) == concurrent[index]) << "session " << index;
  }
}

TEST(CpuEngineTest, SessionsKeepTheirBitsThroughEveryTierAndARestart) {
  const Operator op = RandomOperator(MakeSpec(Family::kKda, DType::kBf16, 1, 2, 32, 16), 1);
  const TemporaryFolder folder;
  Engine resident = MakeCpuEngine(op, kChunkTokens, /*lanes=*/1);
  for (int run = 0; run < 2; ++run) {
    Engine tiered = MakeCpuEngine(op, kChunkTokens, /*lanes=*/3, folder.path());
    RunClients([&](int index) {
      EXPECT_TRUE(RunSession(tiered, op.spec, index) == RunSession(resident, op.spec, index))
          << "session " << index << " in run " << run;
    });
    EXPECT_TRUE(tiered.Drain().ok());
    EXPECT_GE(tiered.CollectStats().tiers[static_cast<int>(Tier::kDisk)].sessions, kClients - 2);
  }
}

// A replica that stops relies on this, before it destroys the threads that run its fleet jobs.
TEST(CpuEngineTest, AwaitIdleWaitsForAReleaseThatStartsAfterTheDrain) {
  const Operator op = RandomOperator(MakeSpec(Family::kKda, DType::kBf16, 1, 2, 32, 16), 1);
  const TemporaryFolder folder;
  const std::filesystem::path state = folder.path() / "state";
  const std::filesystem::path hidden = folder.path() / "hidden";
  int releases = 0;  // Counted on the engine's thread, as each ends.
  Engine engine = MakeCpuEngine(op, kChunkTokens, /*lanes=*/1, state, [&](FleetJob job) {
    engine.Post([&, job = std::move(job)](Scheduler& scheduler, absl::Time now) {
      if (job.kind == FleetJob::Kind::kClaim) return scheduler.FinishClaim(job.key, Claimed{}, now);
      if (job.kind == FleetJob::Kind::kResize) return;
      releases += job.kind == FleetJob::Kind::kRelease ? 1 : 0;
      scheduler.FinishLeaving(job.key, absl::OkStatus(), now);
    });
  });

  // The drain keeps a session that it cannot save.
  std::filesystem::rename(state, hidden);
  const Tokens token(op.spec, 1, 2);
  Client client(engine, "a");
  ASSERT_EQ(ReasonOf(client.Await(client.Send(token, op.spec)).answer), std::nullopt);
  EXPECT_TRUE(absl::IsDataLoss(engine.Drain()));
  EXPECT_EQ(releases, 0);

  std::filesystem::rename(hidden, state);
  engine.Post([](Scheduler& scheduler, absl::Time now) { scheduler.Release({0, "a"}, now); });
  engine.AwaitIdle();
  EXPECT_EQ(releases, 1);
}

}  // namespace
}  // namespace rondo::test
