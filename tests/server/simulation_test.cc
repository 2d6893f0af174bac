// Seeded, unruly clients against a small scheduler, with jobs ending in any order. The Oracle
// judges every answer. Sizes are tiny, so that every limit is met often.

#include <algorithm>
#include <deque>
#include <iterator>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "tests/server/oracle.h"
#include "tests/server/rig.h"

namespace rondo::test {
namespace {

constexpr int kModels = 2;
constexpr int kIdsPerModel = 5;

Limits SmallLimits(uint32_t seed) {
  return {.state_pool_bytes = 3584,
          .idle_timeout = absl::Milliseconds(150),
          .staging_bytes = 6144,
          .transfer_bytes = 16384,
          .reply_cache_bytes = 4096,
          .max_queued_appends = 16,
          .max_queued_appends_per_session = 5,
          .lanes = 1 + seed % 3,
          .max_batch_sessions = 3,
          .max_batch_bytes = kWordBytes * 2 * 40};
}

class Simulation {
 public:
  Simulation(uint32_t seed, Tally& tally)
      : random_(seed),
        rig_({HashModel(256, 16, 2), HashModel(512, 24, 1)}, SmallLimits(seed)),
        oracle_(rig_, tally) {}

  void Run(int steps, bool break_device) {
    for (int step = 0; step < steps && !testing::Test::HasFailure(); ++step) {
      break_next_job_ |= break_device && step == steps * 9 / 10;
      Step();
      oracle_.Check();
    }
    if (!testing::Test::HasFailure()) WindDown();
  }

 private:
  int Below(size_t bound) { return static_cast<int>(random_() % bound); }
  bool Chance(int percent) { return Below(100) < percent; }

  // Usually one of the latest.
  auto& Recent(auto& history) {
    const size_t window = Chance(85) ? std::min<size_t>(history.size(), 8) : history.size();
    return history[history.size() - 1 - Below(window)];
  }

  SessionKey AnyKey() { return {.model = Below(kModels), .id = absl::StrCat(Below(kIdsPerModel))}; }

  void Step() {
    const int roll = Below(100);
    if (roll < 52) return TurnLane(Below(rig_.limits.lanes));
    if (roll < 76) return SendAppends();
    if (roll < 81) return Cancel();
    if (roll < 85) return SendExport();
    if (roll < 87) return SendImport();
    if (roll < 90) return Close();
    rig_.now += absl::Milliseconds(Chance(3) ? 200 : Below(10));
    rig_.scheduler.Expire(rig_.now);
  }

  void TurnLane(int lane) {
    if (!rig_.scheduler.lane_busy(lane)) {
      rig_.Start(lane);
      return;
    }
    if (std::exchange(break_next_job_, false)) {
      rig_.backend.Break();
      oracle_.DeviceFailed();
    }
    rig_.Finish(lane);
  }

  // Mostly what a correct client would send next; `earlier` is the rest of the same message.
  Request& NewRequest(const std::vector<Request*>& earlier) {
    Request& request = requests_.emplace_back();
    request.tokens.resize(Chance(65) ? Below(kMaxDecodeTokens + 1) : Below(70));
    std::ranges::generate(request.tokens, std::ref(random_));

    Append& header = request.header;
    header.session = AnyKey();
    header.request_id = absl::StrCat("append ", requests_.size());
    const Oracle::Life* life = oracle_.Find(header.session);
    header.open = Chance(life != nullptr ? 3 : 80);
    if (!header.open && life != nullptr) {
      header.epoch = life->epoch;
      header.position = life->NextPosition() + (Chance(4) ? 1 : 0);
      for (const Request* other : earlier) {
        if (other->header.session != header.session) continue;
        header.position = other->end();
      }
      const int64_t rewindable = life->NextRewindable();
      if (rewindable > 0 && Chance(70)) header.rewind = 1 + Below(rewindable);
      if (header.rewind > 0 && Chance(50)) request.tokens.clear();
    }
    if (Chance(3)) ++header.rewind;
    header.draft = !request.tokens.empty() &&
                   PhaseOf(std::ssize(request.tokens)) == Phase::kDecode && Chance(70);
    if (Chance(3)) header.refusal = Refuse(Reason::kBadValue, "a value is NaN");
    return request;
  }

  void SendAppends() {
    std::vector<Request*> requests;
    std::vector<Append> appends;
    for (int count = 1 + Below(3); count > 0; --count) {
      Request& request =
          !requests_.empty() && Chance(30) ? Recent(requests_) : NewRequest(requests);
      requests.push_back(&request);
      appends.push_back(rig_.Stage(request.header, request.tokens));
    }
    const absl::Duration timeout =
        Chance(20) ? absl::Milliseconds(Below(15)) : absl::InfiniteDuration();
    oracle_.Submitted(calls_.emplace_back(rig_.Submit(std::move(appends), timeout)), requests);
  }

  void Cancel() {
    if (!calls_.empty()) rig_.Cancel(*Recent(calls_));
  }

  void SendExport() {
    const SessionKey key = AnyKey();
    oracle_.Exported(key, rig_.SubmitExport(key));
  }

  void SendImport() {
    const bool repeat = !imports_.empty() && Chance(40);
    if (!repeat) {
      imports_.emplace_back(Import{.session = AnyKey(),
                                   .request_id = absl::StrCat("import ", imports_.size()),
                                   .position = Position{} + Below(1000)},
                            random_());
    }
    const auto& [request, state] = repeat ? Recent(imports_) : imports_.back();
    oracle_.Imported(request, state, rig_.SubmitImport(request, state));
  }

  void Close() {
    const bool stale = !requests_.empty() && Chance(40);
    const Append target = stale ? Recent(requests_).header : Append{.session = AnyKey()};
    oracle_.Closed(target.session, target.epoch,
                   rig_.scheduler.Close(target.session, target.epoch, rig_.now));
  }

  // Everything accepted must finish by itself, and once the sessions expire nothing may be left.
  void WindDown() {
    for (int turn = 0; turn < 10'000 && !rig_.scheduler.idle(); ++turn) {
      TurnLane(Below(rig_.limits.lanes));
      oracle_.Check();
    }
    ASSERT_TRUE(rig_.scheduler.idle()) << "stuck";
    EXPECT_TRUE(oracle_.all_answered());
    for (const auto& call : calls_) EXPECT_TRUE(call->answered && call.use_count() == 1);
    EXPECT_EQ(rig_.staging.used_bytes(), 0) << "although the reply cache is full";
    EXPECT_EQ(rig_.transfers.used_bytes(), 0);

    rig_.now += rig_.limits.idle_timeout;
    rig_.scheduler.Expire(rig_.now);
    oracle_.Check();
    const Census census = rig_.scheduler.TakeCensus();
    EXPECT_THAT(census.sessions, testing::Each(0));
    EXPECT_EQ(census.session_bytes, 0);
    EXPECT_EQ(census.queued_appends, 0);
    EXPECT_LE(census.reply_cache_bytes, rig_.limits.reply_cache_bytes);
  }

  std::mt19937_64 random_;
  Rig rig_;
  std::deque<Request> requests_;
  std::vector<std::pair<Import, uint64_t>> imports_;
  std::vector<std::shared_ptr<RecordedCall>> calls_;
  Oracle oracle_;
  bool break_next_job_ = false;
};

TEST(SimulationTest, KeepsEveryPromiseWhateverClientsAndTheDeviceDo) {
  Tally tally;
  for (uint32_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Simulation(seed, tally).Run(/*steps=*/2000, /*break_device=*/seed % 4 == 0);
  }
  if (HasFailure()) return;

  // A simulation proves nothing about what never happened in it.
  for (const char* event : {"open",
                            "reopen",
                            "failed open",
                            "append",
                            "pipelined append",
                            "decode",
                            "prefill",
                            "no tokens",
                            "draft",
                            "rewind with no tokens",
                            "rewind with decode",
                            "rewind with prefill",
                            "rewind after a rewind",
                            "no tokens after a rewind",
                            "decode after a rewind",
                            "prefill after a rewind",
                            "export after a rewind",
                            "pipelined rewind",
                            "failed rewind",
                            "attach to a rewind",
                            "retry from before a rewind, replayed",
                            "retry from before a rewind, refused",
                            "beyond_draft",
                            "attach",
                            "a caller leaves, another stays",
                            "replay",
                            "reply_lost",
                            "bad_value",
                            "wrong_position",
                            "wrong_epoch",
                            "session_exists",
                            "session_closed",
                            "session_expired",
                            "unknown_session",
                            "pool_full",
                            "overloaded",
                            "device_failed",
                            "queued, then cancelled",
                            "queued, then deadline_exceeded",
                            "queued, then earlier_append_failed",
                            "queued, then session_closed",
                            "queued, then device_failed",
                            "commit despite cancel",
                            "commit despite close",
                            "close",
                            "expiry",
                            "export",
                            "import",
                            "repeated import",
                            "import: session_exists",
                            "import: session_closed"}) {
    EXPECT_GE(tally[event], 20) << event;
  }
}

}  // namespace
}  // namespace rondo::test
