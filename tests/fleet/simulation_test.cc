// Clients send each request to any replicas, any number of times, while jobs fail and replicas
// drain and crash. A token depends only on its position and its session's seed, so every output
// has one right value, and a step that is lost, doubled or run in two places shows.

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/fleet/fake_fleet.h"

namespace rondo::test {
namespace {

using Replica = FakeFleet::Replica;
using Tally = std::map<std::string, int64_t>;

constexpr int kReplicas = 3;
constexpr int kClients = 5;

Scheduler::Options SmallReplica(uint32_t seed) {
  constexpr int64_t kSlot = 256;
  ModelPlan model = HashModel(kSlot, 16, 1);
  const bool has_pages = seed % 4 >= 2;
  if (has_pages) model = WithPages(model, /*max_context_tokens=*/1 << 20);
  model.restore_slots = kMinRestoreSlots;
  return {
      .models = {model},
      .limits = {.state_pool_bytes = (4 + seed % 3) * kSlot + (has_pages ? 64 * kPageBytes : 0),
                 .idle_timeout = absl::InfiniteDuration(),
                 .host_tier_bytes = seed % 2 == 0 ? 0 : 2 * kSlot,
                 .disk_lanes = 1 + seed % 2,
                 .save_interval = seed % 5 == 0 ? absl::Milliseconds(50) : absl::InfiniteDuration(),
                 .staging_bytes = 65536,
                 .transfer_bytes = 256,
                 .lanes = 2,
                 .max_batch_sessions = 3,
                 .max_batch_bytes = 4096},
      .in_fleet = true};
}

Words TokensAt(uint64_t seed, uint64_t start, uint64_t count) {
  Words tokens(count);
  for (uint64_t& token : tokens) token = seed * 1000 + ++start;
  return tokens;
}

bool IsTransient(const Answer& answer) {
  const std::set<std::optional<Reason>> reasons = {
      Reason::kSessionUnavailable, Reason::kShuttingDown, Reason::kOverloaded, Reason::kDiskFailed,
      Reason::kEarlierAppendFailed};
  return reasons.contains(ReasonOf(answer));
}

// Sends one copy of a request, and gives a way to see its answer.
using Poll = std::function<std::optional<Answer>()>;
using Send = std::function<Poll(Rig&)>;

// One attempt at a request, on one replica.
struct Copy {
  Replica* replica;
  int crashes;  // Of the replica, when it was sent.
  Poll poll;
};

// Has one request at a time, and repeats it until it gets an answer that is not transient.
struct Client {
  SessionKey key;
  Answer session;  // As it knows it. The epoch is 0 if there is none.
  uint64_t seed = 0;
  std::optional<Position> saved;
  bool owner_crashed = false;  // Since its last LookUp, so its requests may be refused.
  bool is_child = false;       // Another client's fork is to create its session.

  Send send;
  std::function<void(const Answer&)> on_final_answer;
  std::vector<Copy> copies;
  std::optional<Answer> final_answer;
  std::deque<Send> committed;  // Its latest appends, whose duplicates may yet turn up.
};

class Simulation {
 public:
  Simulation(uint32_t seed, Tally& tally)
      : random_(seed),
        tally_(tally),
        has_crashes_(seed % 3 == 0),
        fleet_(SmallReplica(seed), kReplicas, random_) {
    for (int id = 0; id < kClients; ++id) {
      clients_.push_back({.key = {.model = 0, .id = absl::StrCat(id)}});
    }
  }

  void Run(int steps) {
    for (int step = 0; step < steps && !testing::Test::HasFailure(); ++step) Step();
    winding_down_ = true;
    for (int step = 0; !IsIdle() && !testing::Test::HasFailure(); ++step) {
      ASSERT_LT(step, 100'000) << "it never becomes idle";
      Step();
    }
    tally_["handover"] += fleet_.handovers;
  }

 private:
  uint64_t Below(uint64_t bound) { return random_() % bound; }
  Replica& AnyReplica() { return fleet_.replicas[Below(kReplicas)]; }

  void Step() {
    const uint64_t roll = Below(1000);
    if (roll < 850) {
      fleet_.Advance(AnyReplica(), /*may_fail=*/!winding_down_);
    } else if (roll < 970) {
      StepClient(clients_[Below(kClients)]);
    } else if (roll < 998 || winding_down_) {
      for (Replica& replica : fleet_.replicas) {
        replica.rig.scheduler().Tick(replica.rig.now += absl::Milliseconds(60));
      }
    } else if (roll == 998 && draining_ == nullptr) {
      draining_ = &AnyReplica();
      drain_ = {&Scheduler::StopAdmitting, &Scheduler::SaveAll, &Scheduler::ReleaseAll};
    } else if (has_crashes_) {
      Crash(AnyReplica());
    }
    Drain();
    if (roll % 8 == 0) CheckOwnership(AnyReplica(), clients_[Below(kClients)].key);
  }

  // A replica serves only the sessions that it has claimed.
  static void CheckOwnership(Replica& replica, const SessionKey& key) {
    if (replica.tickets.contains(key.id)) return;
    EXPECT_TRUE(replica.rig.scheduler().Describe(key).refusal)
        << "it serves a session that it does not own";
  }

  // Takes the draining replica through the steps of a clean stop, and then restarts it. Any session
  // that it failed to release is orphaned, as in a crash.
  void Drain() {
    if (draining_ == nullptr) return;
    Rig& rig = draining_->rig;
    if (drain_.size() < 3 && !rig.scheduler().idle()) return;
    if (drain_.empty()) {
      ++tally_[draining_->tickets.empty() ? "clean drain" : "failed drain"];
      return Crash(*draining_);
    }
    (rig.scheduler().*drain_.front())(rig.now);
    drain_.pop_front();
  }

  void Crash(Replica& replica) {
    if (draining_ == &replica) draining_ = nullptr;
    const std::set<std::string> held = fleet_.Crash(replica);
    for (Client& client : clients_) {
      if (!held.contains(client.key.id)) continue;
      client.owner_crashed = true;
      client.committed.clear();
    }
  }

  // No request is unanswered, and no replica has a claim without a session.
  bool IsIdle() {
    if (std::ranges::any_of(clients_,
                            [](const Client& c) { return c.send || !c.copies.empty(); })) {
      return false;
    }
    return std::ranges::all_of(fleet_.replicas, [](Replica& replica) {
      const Scheduler& scheduler = replica.rig.scheduler();
      return scheduler.idle() &&
             std::ssize(replica.tickets) == scheduler.CollectStats().sessions[0] +
                                                scheduler.files_out_of_date() -
                                                scheduler.CollectStats().unsaved_sessions;
    });
  }

  void SendCopy(Client& client, const Send& send) {
    Replica& replica = AnyReplica();
    client.copies.push_back({&replica, replica.crashes, send(replica.rig)});
  }

  void StepClient(Client& client) {
    std::erase_if(client.copies, [&](const Copy& copy) {
      const std::optional<Answer> answer = copy.poll();
      if (!answer) return copy.replica->crashes != copy.crashes;
      ++tally_[answer->refusal ? std::string(NameOf(answer->refusal->reason)) : "ok"];
      if (!IsTransient(*answer) && (!client.final_answer || !answer->refusal))
        client.final_answer = answer;
      return true;
    });
    if (client.send && !client.final_answer) {
      if (client.copies.empty() || (!winding_down_ && Below(12) == 0))
        SendCopy(client, client.send);
    } else if (client.copies.empty()) {
      const std::optional<Answer> final_answer = std::exchange(client.final_answer, std::nullopt);
      if (std::exchange(client.send, nullptr))
        return std::exchange(client.on_final_answer, nullptr)(*final_answer);
      if (!winding_down_ && !client.is_child) Begin(client);
    }
  }

  void Begin(Client& client) {
    const uint64_t roll = Below(100);
    if (roll < 15 && !client.committed.empty()) {
      return SendCopy(client, client.committed[Below(client.committed.size())]);
    }
    if (roll < 25) return LookUp(client);
    if (roll < 70 || client.session.epoch == Epoch{}) return BeginAppend(client);
    if (roll < 80) {
      return Ask(
          client, [key = client.key, epoch = client.session.epoch] { return Save{key, epoch}; },
          [&client](const Answer& answer) { client.saved = answer.position; });
    }
    if (roll < 90) return BeginClose(client);
    BeginFork(client, clients_[Below(kClients)]);
  }

  // A request that a correct client sends can fail only because of a crash.
  void SendUntilAnswered(Client& client, Send send,
                         const std::function<void(const Answer&)>& on_success) {
    client.send = std::move(send);
    client.on_final_answer = [this, &client, on_success](const Answer& answer) {
      if (!answer.refusal) return on_success(answer);
      EXPECT_TRUE(client.owner_crashed) << answer.refusal->message;
      LookUp(client);
    };
  }

  void Ask(Client& client, const auto& make, const std::function<void(const Answer&)>& on_success) {
    const auto send = [make](Rig& rig) -> Poll {
      return [result = rig.Ask(make())] { return result->answer; };
    };
    SendUntilAnswered(client, send, on_success);
  }

  void BeginAppend(Client& client) {
    const Answer& session = client.session;
    Append append{.session = client.key,
                  .open = session.epoch == Epoch{},
                  .epoch = session.epoch,
                  .position = session.position,
                  .request_id = absl::StrCat(++requests_),
                  .draft = Below(3) == 0,
                  .rewind = static_cast<int64_t>(Below(session.rewindable_tokens + 1))};
    if (append.open) client.seed = requests_;
    const uint64_t start = Number(append.position) - append.rewind;
    const Words tokens = TokensAt(client.seed, start, 1 + Below(append.draft ? 4 : 40));
    uint64_t state = 0;
    AdvanceHash(state, TokensAt(client.seed, 0, start));
    const Words outputs = AdvanceHash(state, tokens);

    const auto runs = std::make_shared<int>(0);
    const Send send = [=, this, &client](Rig& rig) -> Poll {
      return [=, this, &client, call = rig.Submit({rig.Stage(append, tokens)})] {
        const AppendOutcome& outcome = call->outcomes[0];
        if (!call->answered) return std::optional<Answer>();
        if (outcome.payload != nullptr) {
          EXPECT_EQ(ReadWords(*outcome.payload), outputs);
        }
        if (outcome.replayed) ++tally_["replay"];
        if (outcome.times && !client.owner_crashed) {
          EXPECT_EQ(++*runs, 1) << "it has run twice";
        }
        return std::optional(outcome.answer);
      };
    };
    SendUntilAnswered(client, send, [&client, send](const Answer& answer) {
      client.session = answer;
      if (!client.owner_crashed) client.committed.push_back(send);
      if (client.committed.size() > 6) client.committed.pop_front();
    });
  }

  void BeginClose(Client& client) {
    client.saved.reset();
    Ask(
        client, [key = client.key, epoch = client.session.epoch] { return Close{key, epoch}; },
        [&client](const Answer&) { client.session = {}; });
  }

  void BeginFork(Client& parent, Client& child) {
    if (child.send || !child.copies.empty() || child.is_child || child.session.epoch != Epoch{})
      return;
    child.is_child = true;
    child.seed = parent.seed;
    const auto make = [key = parent.key, at = parent.session, id = absl::StrCat(++requests_),
                       child = child.key.id] {
      return Fork{key, at.epoch, at.position, id, child};
    };
    Ask(parent, make, nullptr);
    parent.on_final_answer = [this, &parent, &child](const Answer& answer) {
      child.is_child = false;
      if (!answer.refusal) {
        ++tally_["fork"];
        child.session = answer;
        return;
      }
      EXPECT_TRUE(parent.owner_crashed || child.owner_crashed) << answer.refusal->message;
      child.owner_crashed = true;
      LookUp(child);
      LookUp(parent);
    };
  }

  // Asks for the session's epoch and position, and goes on from there.
  void LookUp(Client& client) {
    const bool had_crashed = std::exchange(client.owner_crashed, false);
    client.send = [key = client.key](Rig& rig) -> Poll {
      const auto result = std::make_shared<std::optional<Answer>>();
      const auto visit = [=, &rig](const std::optional<Refusal>& refusal, absl::Time) {
        *result = refusal ? Answer{.refusal = refusal} : rig.scheduler().Describe(key);
      };
      rig.scheduler().WhenOwned(key, visit, rig.now);
      return [result] { return *result; };
    };
    client.on_final_answer = [this, &client, had_crashed](const Answer& answer) {
      const auto place = [](const Answer& of) {
        return std::tuple(of.epoch, of.position, of.rewindable_tokens);
      };
      if (!had_crashed && !client.owner_crashed) {
        EXPECT_EQ(place(answer), place(client.session));
        EXPECT_NE(ReasonOf(answer), Reason::kSessionLost);
      }
      if (client.saved) {
        // A rewind since the save may have taken back a draft.
        EXPECT_GE(answer.position + kMaxDecodeTokens, *client.saved) << "a save is lost";
        EXPECT_FALSE(answer.refusal);
      }
      // A crash can take a tombstone with it, so this may be a late duplicate's session.
      const bool is_unexpected = client.session.epoch == Epoch{} && !answer.refusal;
      client.session = answer;
      if (ReasonOf(answer) != Reason::kSessionLost && !is_unexpected) return;
      client.owner_crashed = true;
      BeginClose(client);
    };
  }

  std::mt19937_64 random_;
  Tally& tally_;
  const bool has_crashes_;
  bool winding_down_ = false;  // Nothing new begins, and nothing fails.
  FakeFleet fleet_;
  std::deque<Client> clients_;
  uint64_t requests_ = 0;
  Replica* draining_ = nullptr;
  std::deque<void (Scheduler::*)(absl::Time)> drain_;  // The steps that are left.
};

TEST(FleetSimulation, NoSessionIsDoubledOrSilentlyLost) {
  Tally tally;
  for (uint32_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Simulation(seed, tally).Run(10'000);
  }
  for (const char* event :
       {"handover", "replay", "fork", "clean drain", "failed drain", "rolled_back", "session_lost",
        "session_closed", "session_unavailable"}) {
    EXPECT_GT(tally[event], 5) << event;
  }
}

}  // namespace
}  // namespace rondo::test
