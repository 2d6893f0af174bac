// State that moves while the server runs: snapshots, forks and tiers.
#include <filesystem>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "client/snapshot.h"
#include "tests/state/state_test.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using client::Reason;
using client::Tier;

class Snapshots : public StateTest {};
class Forks : public StateTest {
 protected:
  static client::SessionFork ForkOf(const Follower& parent) {
    return {.model = parent.script->model(),
            .session = parent.id,
            .epoch = parent.epoch,
            .position = parent.position(),
            .request_id = client::NewRequestId(),
            .child = client::NewRequestId()};
  }

  Follower Fork(const Follower& parent, const client::SessionFork& fork) const {
    return {parent.script, fork.child, client().ForkSession(fork).value().epoch, parent.steps};
  }
};
class Tiers : public StateTest {
 protected:
  std::map<Tier, int> CountByTier() const {
    std::map<Tier, int> counts;
    const std::vector<client::SessionInfo> sessions = client().ListSessions().value();
    for (const client::SessionInfo& session : sessions) ++counts[session.tier];
    return counts;
  }
};
RONDO_ON_EACH_DEVICE(Snapshots);
RONDO_ON_EACH_DEVICE(Forks);
RONDO_ON_EACH_DEVICE(Tiers);

TEST_P(Snapshots, AnImportedSessionContinuesBitForBit) {
  Start(MakeConfig());
  const TestServer other(MakeConfig({{"state_pool_bytes", 8 << 20}}), GetParam());
  for (const std::string model : kModels) {
    Follower follower = Open(NewScript(model, 12), 5);
    const client::Snapshot snapshot = client().ExportSession(model, follower.id).value();
    follower.epoch = other.client().ImportSession(model, follower.id, snapshot).value().epoch;
    EXPECT_THAT(follower.CheckState(other.client()), IsOk());
    EXPECT_THAT(follower.Finish(other.client()), IsOk());
  }
}

TEST_P(Snapshots, ACpuServerContinuesWithinTolerance) {
  if (GetParam() == Device::kCpu)
    GTEST_SKIP() << "from one CPU server to another, every bit is the same";
  Start(MakeConfig());
  const TestServer cpu(MakeConfig(), Device::kCpu);
  for (const std::string model : kModels) {
    const Follower follower = Open(NewScript(model, 12), 6);
    const client::Snapshot snapshot = client().ExportSession(model, follower.id).value();
    client::SessionAppend append = follower.Next();
    const client::Tensor expected = Send(append).outputs.at(0);
    append.epoch = cpu.client().ImportSession(model, follower.id, snapshot).value().epoch;
    const client::Tensor got = cpu.client().Append({&append, 1}).front().outputs.at(0);
    EXPECT_EQ(FindMismatch(Widen(got.dtype, got.bytes()), Widen(expected.dtype, expected.bytes()),
                           got.shape[0], kTensorCoreTolerance.output),
              std::nullopt);
  }
}

TEST_P(Snapshots, ABadFileIsRefusedWithItsCauseAndChangesNothing) {
  Config config = MakeConfig({{"state_pool_bytes", 8 << 20}});
  config.models["other weights"] = MakeOperator(/*seed=*/2);
  Start(config);
  Follower follower = Open(NewScript(kOperator), 2);
  const std::string good = client().ExportSession(kOperator, follower.id).value().bytes;
  std::string flipped = good;
  flipped[good.size() / 2] ^= 1;
  const struct {
    std::string model;
    std::string bytes;
    Reason reason;
    std::string cause;
  } cases[] = {
      {kOperator, good.substr(0, good.size() - 1), Reason::kBadSnapshot, "truncated"},
      {kOperator, flipped, Reason::kBadSnapshot, "corrupt"},
      {kOperator, absl::StrReplaceAll(good, {{R"(format":"1")", R"(format":"2")"}}),
       Reason::kNewerSnapshot, "newer format"},
      {"other weights", good, Reason::kForeignSnapshot, "another model"},
      {kLanguageModel, good, Reason::kForeignSnapshot, "another model"},
  };
  for (const auto& [model, bytes, reason, cause] : cases) {
    EXPECT_THAT(client().ImportSession(model, "new", {.bytes = bytes}), IsRefused(reason, cause));
  }
  EXPECT_THAT(client().ImportSession(kOperator, follower.id, {.bytes = good}),
              IsRefused(Reason::kSessionExists));
  EXPECT_EQ(client().ListSessions().value().size(), 1);
  EXPECT_THAT(follower.Finish(client()), IsOk());
}

TEST_P(Snapshots, AStateOf256MiBPassesUnderAMessageLimitOf4MiB) {
  OperatorSpec spec = MakeSpec(Family::kSimpleGla, DType::kBf16, 256, 256, 512, 512);
  spec.drafts = false;
  ASSERT_EQ(StateBytes(spec), 256 << 20);
  const Operator op = RandomOperator(spec, 1);
  const TestServer server({.models = {{"large", op}},
                           .limits = {{"state_pool_bytes", 3 * SlotBytes(op)},
                                      {"prefill_slots", 1},
                                      {"transfer_bytes", StateBytes(op)},
                                      {"max_batch_bytes", 128 << 20},
                                      {"max_message_bytes", 4 << 20}}},
                          GetParam());
  client::Session original = server.NewSession("large");
  ASSERT_THAT(original.Append(Inputs(spec, Tokens(spec, 1, 1)).views()), IsOk());
  const std::string file = root_ / "snapshot";
  ASSERT_THAT(server.client().ExportToFile("large", original.id(), file), IsOk());
  EXPECT_GT(std::filesystem::file_size(file), StateBytes(spec));
  client::Session copy(server.client(), original.model(), "copy",
                       server.client().ImportFromFile("large", "copy", file).value());

  // Every element of the state counts towards the next output.
  const Inputs next(spec, Tokens(spec, 1, 2));
  EXPECT_TRUE(copy.Append(next.views()).outputs.at(0).data ==
              original.Append(next.views()).outputs.at(0).data);
  EXPECT_EQ(copy.position(), 2);
}

TEST_P(Forks, ParentAndChildNeverAffectEachOther) {
  Start(MakeConfig());
  for (const std::string model : kModels) {
    Follower parent = Open(NewScript(model), 2);
    const client::SessionFork fork = ForkOf(parent);
    Follower early = Fork(parent, fork);
    Follower late = Fork(parent, ForkOf(parent));
    EXPECT_THAT(early.Advance(client(), 2), IsOk());
    EXPECT_THAT(parent.CheckState(client()), IsOk());
    EXPECT_THAT(parent.Finish(client()), IsOk());

    // A retry finds the child, although both have moved on. A new request does not.
    EXPECT_EQ(client().ForkSession(fork).value().position, early.position());
    client::SessionFork again = ForkOf(parent);
    again.child = early.id;
    EXPECT_THAT(client().ForkSession(again), IsRefused(Reason::kSessionExists));

    EXPECT_THAT(parent.Close(client()), IsOk());
    EXPECT_THAT(early.Finish(client()), IsOk());
    EXPECT_THAT(late.Finish(client()), IsOk());
  }
}

TEST_P(Forks, OnlyTheParentKeepsAnOpenDraft) {
  Start(MakeConfig());
  for (const std::string model : kModels) {
    Follower parent = Open(NewScript(model), 4);
    Follower child = Fork(parent, ForkOf(parent));
    EXPECT_THAT(child.Advance(client()), IsRefused(Reason::kBeyondDraft));
    EXPECT_THAT(parent.Finish(client()), IsOk());
    EXPECT_THAT(child.CheckState(client()), IsOk());
  }
}

TEST_P(Forks, AKeptPromptIsForkedFromAnyTier) {
  Start(MakeConfig({{"host_tier_bytes", RoomFor(2)}}));
  const Script* script = NewScript(kOperator);
  const Follower prompt = Open(script, 1);
  ASSERT_THAT(client().KeepSession(kOperator, prompt.id, prompt.epoch, true), IsOk());
  const auto evictions_have_ended = [&, capacity = server_->Model(kOperator).session_capacity] {
    return server_->Metric("rondo_tier_sessions", {R"(tier="device")"}) <= capacity;
  };
  for (const Tier tier : {Tier::kDevice, Tier::kHost, Tier::kDisk}) {
    // One eviction at a time, or the prompt could pass through the host tier unseen.
    ASSERT_TRUE(Eventually([&] {
      if (!evictions_have_ended()) return false;
      if (prompt.Get(client()).value().tier == tier) return true;
      Open(script, 1);
      return false;
    }));
    Follower child = Fork(prompt, ForkOf(prompt));
    EXPECT_FALSE(child.Get(client()).value().kept);
    EXPECT_THAT(child.Finish(client()), IsOk());
    EXPECT_THAT(child.Close(client()), IsOk());
  }
  EXPECT_TRUE(prompt.Get(client()).value().kept);
}

TEST_P(Tiers, TenTimesThePoolsSessionsUseEveryTierWithTheSameBits) {
  Start(MakeConfig({{"host_tier_bytes", RoomFor(20)}}));
  constexpr int kClients = 4;
  std::vector<std::vector<Follower>> groups(kClients);
  const int64_t operators = 10 * server_->Model(kOperator).session_capacity;
  for (int index = 0; index < operators + 12; ++index) {
    groups[index % kClients].push_back({NewScript(index < operators ? kOperator : kLanguageModel)});
  }

  // Each message names more sessions than the pool holds. Two rounds end with every draft open.
  for (int round = 0; round < 6; ++round) {
    std::vector<std::jthread> clients;
    clients.reserve(kClients);
    for (std::vector<Follower>& group : groups) {
      clients.emplace_back([&] { EXPECT_THAT(AdvanceTogether(client(), group), IsOk()); });
    }
    clients.clear();
    EXPECT_THAT(CountByTier(),
                testing::ElementsAre(testing::Key(Tier::kDevice), testing::Key(Tier::kHost),
                                     testing::Key(Tier::kDisk)));
  }
  for (const std::vector<Follower>& group : groups) {
    for (const Follower& follower : group) EXPECT_THAT(follower.CheckState(client()), IsOk());
  }
  for (const std::vector<Follower>& group : groups) {
    for (const Follower& follower : group) EXPECT_THAT(follower.Close(client()), IsOk());
  }
  EXPECT_THAT(SessionFiles(), testing::IsEmpty());
}

TEST_P(Tiers, OneBudgetBoundsTheFolderWhereverItsSessionsAre) {
  const int64_t room = 20;
  const double budget = RoomFor(room) + room * 4096;
  Start(MakeConfig({{"host_tier_bytes", RoomFor(3)}, {"disk_tier_bytes", budget}}));
  const Script* scripts[] = {NewScript(kOperator), NewScript(kOperator), NewScript(kOperator)};
  std::vector<Follower> followers(room);
  for (int index = 0; index < room; ++index) followers[index] = Open(scripts[index % 3], 4);
  Follower extra{scripts[0]};
  EXPECT_THAT(extra.Advance(client()), IsRefused(Reason::kPoolFull, "disk_tier_bytes"));

  // Every session that was accepted can be saved, and they can still be offloaded and restored.
  for (const Follower& follower : followers) EXPECT_THAT(follower.Save(client()), IsOk());
  int64_t bytes = 0;
  for (const std::filesystem::path& file : SessionFiles()) bytes += file_size(file);
  EXPECT_LE(bytes, budget);
  EXPECT_EQ(server_->Metric("rondo_folder_used_bytes"), budget);
  EXPECT_THAT(AdvanceTogether(client(), followers), IsOk());
  for (Follower& follower : followers) EXPECT_THAT(follower.Finish(client()), IsOk());
  EXPECT_THAT(followers.front().Close(client()), IsOk());
  EXPECT_THAT(extra.Finish(client()), IsOk());
}

}  // namespace
}  // namespace rondo::test
