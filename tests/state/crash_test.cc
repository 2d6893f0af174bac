// Kills or stops a server under load, again and again, and checks each session against what was
// acknowledged.
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <iostream>
#include <optional>
#include <random>
#include <set>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "tests/state/state_test.h"

namespace rondo::test {
namespace {

using client::Reason;

struct Outcomes {
  int intact = 0;
  int rolled_back = 0;
  int lost = 0;  // Never saved.
  int stayed_closed = 0;
};

// What the server has acknowledged for one session id. After each close or loss, the id is opened
// again with another script, so a file that came back from an earlier session has the wrong bits.
class TrackedSession {
 public:
  TrackedSession(std::span<const Script* const> scripts, size_t first)
      : scripts_(scripts), script_index_(first), follower_{scripts[first % scripts.size()]} {}

  // Makes one call. A failure leaves it in doubt, until Recover.
  absl::Status Act(const client::Client& client, std::mt19937& random) {
    const int dice = follower_.steps == 0 ? 100 : random() % 100;
    if (follower_.finished() || dice < 4) {
      doubt_ = Doubt::kClose;
      ABSL_RETURN_IF_ERROR(follower_.Close(client));
      StartNextScript();
    } else if (dice < 20) {
      ABSL_ASSIGN_OR_RETURN(const client::SessionInfo info,
                            dice < 12 ? follower_.Save(client) : follower_.Get(client));
      EXPECT_TRUE(dice >= 12 || info.saved_position == follower_.position());
      EXPECT_GE(info.saved_position, saved_position_);
      saved_position_ = info.saved_position;
    } else {
      doubt_ = Doubt::kAppend;
      ABSL_RETURN_IF_ERROR(follower_.Advance(client));
      epochs_.insert(follower_.epoch);
    }
    doubt_ = Doubt::kNone;
    return absl::OkStatus();
  }

  // Checks what a restarted server has of the session, and goes on from there.
  void Recover(const client::Client& client, bool crashed, Outcomes& outcomes) {
    const Doubt doubt = std::exchange(doubt_, Doubt::kNone);
    const absl::StatusOr<client::SessionInfo> info = follower_.Get(client);
    if (!info.ok()) {
      ASSERT_THAT(
          info, testing::AnyOf(IsRefused(Reason::kUnknownSession),
                               IsRefused(Reason::kSessionClosed), IsRefused(Reason::kSessionLost)));
      ASSERT_TRUE(!saved_position_ || doubt == Doubt::kClose) << "a saved session is gone";
      const Reason why = client::ReasonOf(info.status());
      const bool was_open = follower_.steps > 0 && doubt != Doubt::kClose;
      ASSERT_TRUE(crashed || (!was_open && why != Reason::kSessionLost)) << "a stop lost a session";
      ASSERT_TRUE(!was_open || why == Reason::kSessionLost) << "a loss was not reported";
      ASSERT_TRUE(why != Reason::kSessionLost || follower_.steps > 0 || doubt == Doubt::kAppend)
          << "a close was forgotten";
      if (why == Reason::kSessionLost) {
        Follower successor{follower_.script, follower_.id};
        ASSERT_THAT(successor.Advance(client), IsRefused(why))
            << "a lost session started again from zeros";
        ASSERT_THAT(client.CloseSession(follower_.script->model(), follower_.id, 0), IsOk());
      }
      ++(why == Reason::kSessionLost ? outcomes.lost : outcomes.stayed_closed);
      return StartNextScript();
    }

    const std::optional<int> steps = follower_.script->StepsAt(info->position);
    ASSERT_TRUE(steps) << "part of an append was saved, up to " << info->position;
    ASSERT_GE(info->position, saved_position_.value_or(0)) << "a save was lost";
    ASSERT_LE(*steps, follower_.steps + (doubt == Doubt::kAppend)) << "it was never that far";
    ASSERT_TRUE(epochs_.insert(info->epoch).second || !crashed) << "an epoch came twice";
    ASSERT_TRUE(*steps >= follower_.steps || crashed) << "a stop lost tokens";
    ++(*steps < follower_.steps ? outcomes.rolled_back : outcomes.intact);
    if (crashed && follower_.steps > 0 && !follower_.finished()) {
      // Even a request that fits the position is refused, so a client always hears of the crash.
      const client::AppendResult refused = client.Append({{follower_.Next()}}).front();
      ASSERT_THAT(refused, IsRefused(Reason::kRolledBack));
      ASSERT_EQ(refused.position, info->position);
    }

    follower_.steps = *steps;
    follower_.epoch = info->epoch;
    saved_position_ = info->position;
    ASSERT_THAT(follower_.CheckState(client), IsOk());
  }

 private:
  enum class Doubt { kNone, kAppend, kClose };

  // The scripts share a model.
  void StartNextScript() {
    follower_ = {scripts_[++script_index_ % scripts_.size()], follower_.id};
    saved_position_.reset();
  }

  std::span<const Script* const> scripts_;
  size_t script_index_;
  Follower follower_;                      // As acknowledged.
  std::optional<int64_t> saved_position_;  // The last that the server reported.
  std::set<uint64_t> epochs_;
  Doubt doubt_ = Doubt::kNone;
};

class Crashes : public StateTest {
 protected:
  static constexpr size_t kClients = 4;
  static constexpr size_t kSessionsPerClient = 5;

  // Lets the clients make some calls, and signals the server while they make more.
  void EndUnderLoad(int signal, std::span<TrackedSession> tracked, std::mt19937& random) {
    std::atomic<int> calls_left = random() % 150;
    std::atomic<bool> killed = false;
    std::vector<std::jthread> clients;
    clients.reserve(kClients);
    for (size_t index = 0; index < kClients; ++index) {
      const std::span own = tracked.subspan(index * kSessionsPerClient, kSessionsPerClient);
      clients.emplace_back([&, own, choices = std::mt19937(random())]() mutable {
        absl::Status status;
        for (; status.ok(); --calls_left)
          status = own[choices() % own.size()].Act(client(), choices);
        EXPECT_TRUE(killed) << status;
        if (signal == SIGKILL) {
          EXPECT_THAT(status, IsInDoubt(absl::StatusCode::kUnavailable));
        } else {
          EXPECT_TRUE(absl::IsUnavailable(status) || absl::IsCancelled(status)) << status;
        }
        calls_left = 0;
      });
    }
    while (calls_left > 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
    killed = true;
    EXPECT_EQ(server_->End(signal).code, signal == SIGKILL ? 128 + SIGKILL : 0);
  }

  // Ends the server that many times, each with one of the signals, and checks every session after
  // each restart.
  void RestartRepeatedly(const Limits& limits, int restarts, const std::vector<int>& signals,
                         uint32_t seed);
};
RONDO_ON_EACH_DEVICE(Crashes);

void Crashes::RestartRepeatedly(const Limits& limits, int restarts, const std::vector<int>& signals,
                                uint32_t seed) {
  Config config = MakeConfig(limits);
  config.checkpoints[kHybrid] = SmallCheckpoint(kHybrid);
  Start(config);
  std::vector<const Script*> operators(7);
  std::vector<const Script*> language_models(3);
  std::vector<const Script*> hybrids(3);
  for (const Script*& script : operators) script = NewScript(kOperator, 18);
  for (const Script*& script : language_models) script = NewScript(kLanguageModel, 18);
  for (const Script*& script : hybrids) script = NewScript(kHybrid, 18);
  std::vector<TrackedSession> tracked;
  while (tracked.size() < kClients * kSessionsPerClient) {
    const size_t kind = tracked.size() % kSessionsPerClient;
    tracked.emplace_back(kind == 0   ? language_models
                         : kind <= 2 ? hybrids
                                     : operators,
                         tracked.size());
  }

  std::mt19937 random(seed);
  Outcomes outcomes;
  for (int restart = 0; restart < restarts && !HasFailure(); ++restart) {
    SCOPED_TRACE(restart);
    const int signal = signals[random() % signals.size()];
    EndUnderLoad(signal, tracked, random);
    server_->Restart();
    for (TrackedSession& session : tracked) session.Recover(client(), signal == SIGKILL, outcomes);
  }
  std::cout << outcomes.intact << " intact, " << outcomes.rolled_back << " rolled back, "
            << outcomes.lost << " reported lost, " << outcomes.stayed_closed << " stayed closed\n";
  EXPECT_GT(outcomes.intact, 0);
  EXPECT_GT(outcomes.rolled_back, 0);
  EXPECT_GT(outcomes.stayed_closed, 0);

  // No crash has leaked a page, in memory or on the disk.
  const std::vector<client::SessionInfo> sessions = client().ListSessions().value();
  for (const client::SessionInfo& session : sessions) {
    EXPECT_THAT(client().CloseSession(session.model, session.id, 0), IsOk());
  }
  EXPECT_TRUE(Eventually([&] { return server_->Metric("rondo_tier_pages") == 0; }));
  EXPECT_TRUE(std::filesystem::is_empty(state_dir_ / "pages"));
}

TEST_P(Crashes, KillsAmidConstantSavesLoseOnlyUnsavedTokens) {
  RestartRepeatedly({{"host_tier_bytes", RoomFor(4)}, {"save_interval_seconds", 0.02}}, 35,
                    {SIGKILL}, 1);
}

// Each run under --gtest_repeat has the next seed, counting from --gtest_random_seed.
TEST_P(Crashes, KillsStopsAndHangUpsLoseOnlyUnsavedTokensByDefault) {
  static uint32_t seed = GTEST_FLAG_GET(random_seed);
  RestartRepeatedly({}, 20, {SIGKILL, SIGKILL, SIGTERM, SIGHUP}, ++seed);
}

}  // namespace
}  // namespace rondo::test
