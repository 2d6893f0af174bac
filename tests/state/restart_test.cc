// State that outlives the server: stops, saves, and a folder that is full, damaged or taken.
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "client/snapshot.h"
#include "tests/state/state_test.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using client::Reason;
using testing::HasSubstr;

class Restart : public StateTest {
 protected:
  void StopAndStart() {
    server_->Stop();
    server_->Restart();
  }

  void Crash() {
    server_->End(SIGKILL);
    server_->Restart();
  }

  // Checks that the client is told that the session was rolled back to this many steps, and
  // takes the follower back there too.
  void ExpectRollBack(Follower& follower, int steps) const {
    const client::AppendResult refused = Send(follower.Next());
    EXPECT_THAT(refused, IsRefused(Reason::kRolledBack));
    EXPECT_EQ(refused.position, follower.script->PositionAfter(steps));
    EXPECT_NE(refused.epoch, follower.epoch);
    follower.epoch = refused.epoch;
    follower.steps = steps;
  }

  // Saves a session that has no file yet, and returns its new file.
  fs::path SaveToNewFile(const Follower& follower) const {
    const std::set<fs::path> before = SessionFiles();
    EXPECT_THAT(follower.Save(client()), IsOk());
    std::vector<fs::path> added;
    std::ranges::set_difference(SessionFiles(), before, std::back_inserter(added));
    return added.at(0);
  }

  // To the server, a write past this size fails just as it would on a full disk.
  void LimitFileSize(rlim_t bytes) const {
    rlimit limit{};
    ASSERT_EQ(prlimit(server_->pid(), RLIMIT_FSIZE, nullptr, &limit), 0);
    limit.rlim_cur = std::min(bytes, limit.rlim_max);
    ASSERT_EQ(prlimit(server_->pid(), RLIMIT_FSIZE, &limit, nullptr), 0);
  }

  // More than the server's log needs, and less than the operator's state.
  static constexpr rlim_t kTooLittleRoom = 60'000;
};
RONDO_ON_EACH_DEVICE(Restart);

TEST_P(Restart, AStopKeepsEverySessionAndNoRetryRunsTwice) {
  Start(MakeConfig({{"host_tier_bytes", RoomFor(5)}}));
  const Script* scripts[] = {NewScript(kOperator), NewScript(kLanguageModel)};
  std::vector<Follower> followers;
  std::vector<client::SessionAppend> last_appends;
  for (int index = 0; index < 30; ++index) {
    Follower& follower = followers.emplace_back(Open(scripts[index % 2], index % 5));
    last_appends.push_back(follower.Next());
    ASSERT_THAT(follower.Advance(client()), IsOk());
  }
  Follower closed{scripts[0]};
  const client::SessionAppend opening = closed.Next();
  ASSERT_THAT(closed.Advance(client()), IsOk());
  ASSERT_THAT(closed.Save(client()), IsOk());
  ASSERT_THAT(closed.Close(client()), IsOk());
  ASSERT_THAT(client().KeepSession(kOperator, followers[0].id, 0, true), IsOk());

  StopAndStart();
  StopAndStart();  // This run has restored none of them.
  EXPECT_THAT(closed.Get(client()), IsRefused(Reason::kSessionClosed));
  EXPECT_THAT(Send(opening), IsRefused(Reason::kSessionClosed));  // A late duplicate.
  EXPECT_TRUE(followers[0].Get(client()).value().kept);
  for (size_t index = 0; index < followers.size(); ++index) {
    const client::AppendResult retried = Send(last_appends[index]);
    EXPECT_THAT(retried, IsRefused(Reason::kReplyLost));
    EXPECT_EQ(retried.position, followers[index].position());
    EXPECT_THAT(followers[index].Finish(client()), IsOk());
  }
}

// The sessions stop at different steps of their script, some with a draft open.
TEST_P(Restart, EveryFamilyKeepsItsBitsInEveryTier) {
  for (const Family family : kFamilies) {
    const std::string model(NameOf(family));
    SCOPED_TRACE(model);
    const Operator op = RandomOperator(TunedSpec(family, DType::kBf16, 1, 2), 1);
    Start({.models = {{model, op}},
           .limits = {{"state_pool_bytes", 8 * SlotBytes(op)},
                      {"host_tier_bytes", 4 * StateBytes(op, kMaxDecodeTokens)},
                      {"prefill_slots", 1}}});
    const Script* script = NewScript(model);
    constexpr int kSessions = 20;
    std::vector<Follower> followers;
    followers.reserve(kSessions);
    std::set<client::Tier> tiers;
    for (int index = 0; index < kSessions; ++index)
      followers.push_back(Open(script, 1 + index % 5));
    for (const Follower& follower : followers) tiers.insert(follower.Get(client()).value().tier);
    EXPECT_EQ(tiers.size(), 3);

    for (size_t index = 0; index < followers.size(); ++index) {
      if (index == followers.size() / 2) StopAndStart();
      EXPECT_THAT(followers.rbegin()[index].Finish(client()), IsOk());
    }
    server_->Stop();
  }
}

TEST_P(Restart, AGenerationGoesOnAfterAStop) {
  Start(MakeConfig());
  const std::vector<int32_t> prompt = {1, 2, 3};
  const auto options = [](int64_t max_tokens) {
    return client::GenerateOptions{
        .max_tokens = max_tokens, .sampling = {.temperature = 1, .seed = 0}, .ignore_eos = true};
  };
  const std::vector<int32_t> unbroken =
      server_->NewSession(kLanguageModel).Generate(prompt, options(12)).token_ids;
  client::Session session = server_->NewSession(kLanguageModel);
  std::vector<int32_t> tokens = session.Generate(prompt, options(5)).token_ids;

  EXPECT_EQ(server_->Metric("rondo_finished_generations_total", {R"(reason="length")"}), 2);
  EXPECT_EQ(server_->Metric("rondo_finished_generations_total"), 2);

  StopAndStart();
  EXPECT_EQ(client().GetGeneration(kLanguageModel, session.id()).value().drawn.token_ids, tokens);
  std::ranges::copy(session.Generate({}, options(7)).token_ids, std::back_inserter(tokens));
  EXPECT_THAT(tokens, testing::AllOf(testing::SizeIs(12), unbroken));
}

TEST_P(Restart, ACrashRollsBackToTheLastSave) {
  Start(MakeConfig({{"save_interval_seconds", 0}}));
  std::vector<Follower> saved;
  for (const std::string model : kModels) {
    Follower& follower = saved.emplace_back(Open(NewScript(model), 3));
    EXPECT_EQ(follower.Save(client()).value().saved_position, follower.position());
    ASSERT_THAT(follower.Advance(client(), 2), IsOk());
  }
  Follower unsaved = Open(saved[0].script, 2);
  ASSERT_TRUE(Eventually(
      [&] { return absl::StrContains(ReadFile(state_dir_ / "tombstones"), unsaved.id); }));

  Crash();
  // Neither a change that is saved nor a clean stop may make the server forget the crash.
  ASSERT_THAT(client().KeepSession(kOperator, saved[0].id, 0, true), IsOk());
  StopAndStart();
  EXPECT_TRUE(saved[0].Get(client()).value().rolled_back);
  EXPECT_THAT(unsaved.Advance(client()), IsRefused(Reason::kSessionLost));
  EXPECT_THAT(server_->log(), HasSubstr("1 sessions are lost"));
  for (Follower& follower : saved) {
    EXPECT_THAT(follower.Save(client()), IsRefused(Reason::kRolledBack));
    ExpectRollBack(follower, 3);
    EXPECT_THAT(follower.Finish(client()), IsOk());
  }
}

TEST_P(Restart, ByDefaultAnIdleSessionLosesNoTokenInACrash) {
  Start(MakeConfig());
  Follower follower = Open(NewScript(kOperator), 3);
  ASSERT_TRUE(Eventually([&] { return server_->Metric("rondo_unsaved_sessions") == 0; }));
  EXPECT_EQ(server_->Metric("rondo_oldest_unsaved_change_seconds"), 0);
  Crash();
  ExpectRollBack(follower, 3);
  EXPECT_THAT(follower.Finish(client()), IsOk());
}

TEST_P(Restart, TheIntervalSavesWithoutBeingAsked) {
  Start(MakeConfig({{"save_interval_seconds", 0.05}}));
  Follower follower{NewScript(kOperator)};
  for (int save = 0; save < 2; ++save) {
    ASSERT_THAT(follower.Advance(client(), 2), IsOk());
    ASSERT_TRUE(Eventually(
        [&] { return follower.Get(client()).value().saved_position == follower.position(); }));
  }
  Crash();
  ExpectRollBack(follower, 4);
  EXPECT_THAT(follower.Finish(client()), IsOk());
}

TEST_P(Restart, AnExpiredSessionDoesNotComeBack) {
  Start(MakeConfig());
  const Follower idle = Open(NewScript(kOperator), 1);
  Follower kept = Open(idle.script, 2);
  ASSERT_THAT(client().KeepSession(kOperator, kept.id, kept.epoch, true), IsOk());
  Start(MakeConfig({{"idle_timeout_seconds", 0.05}}));
  ASSERT_TRUE(Eventually([&] { return SessionFiles().size() == 1; }));
  EXPECT_THAT(idle.Get(client()), IsRefused(Reason::kSessionExpired));
  EXPECT_THAT(server_->log(), HasSubstr(idle.id + "' of model kda has expired"));
  StopAndStart();
  EXPECT_THAT(idle.Get(client()), IsRefused(Reason::kSessionExpired));
  EXPECT_THAT(kept.Finish(client()), IsOk());
}

TEST_P(Restart, AFullDiskLosesNoLiveSession) {
  Start(MakeConfig({{"save_interval_seconds", 0}}));
  const Script* script = NewScript(kOperator);
  std::vector<Follower> followers = {Open(script, 1)};
  LimitFileSize(kTooLittleRoom);
  EXPECT_THAT(followers[0].Save(client()), IsRefused(Reason::kDiskFailed, "File too large"));
  EXPECT_THAT(server_->log(), HasSubstr("File too large"));
  EXPECT_GT(server_->Metric("rondo_oldest_unsaved_change_seconds"), 0);

  // Once the pool is full, no session can make way for a new one.
  absl::Status status;
  while (status.ok() && followers.size() < 100) {
    status = followers.emplace_back(script).Advance(client());
  }
  EXPECT_THAT(status, testing::AnyOf(IsRefused(Reason::kPoolFull), IsRefused(Reason::kDiskFailed)));
  for (Follower& follower : followers) {
    if (follower.steps == 0) continue;
    EXPECT_THAT(follower.Advance(client(), 2), IsOk());
  }

  LimitFileSize(RLIM_INFINITY);
  EXPECT_TRUE(Eventually([&] { return followers.back().Advance(client()).ok(); }));
  StopAndStart();
  for (Follower& follower : followers) EXPECT_THAT(follower.Finish(client()), IsOk());
}

TEST_P(Restart, AStopOnAFullDiskIsReportedAndKeepsTheLastSave) {
  Start(MakeConfig({{"save_interval_seconds", 0}}));
  Follower follower = Open(NewScript(kOperator), 2);
  ASSERT_THAT(follower.Save(client()), IsOk());
  ASSERT_THAT(follower.Advance(client(), 2), IsOk());
  Follower small = Open(NewScript(kLanguageModel), 2);  // Its file still fits.
  LimitFileSize(kTooLittleRoom);
  EXPECT_THAT(server_->End(SIGTERM), FailsWith("cannot write", "File too large"));

  server_->Restart();
  for (Follower* survivor : {&follower, &small}) {
    ExpectRollBack(*survivor, 2);
    EXPECT_THAT(survivor->Finish(client()), IsOk());
  }
}

TEST_P(Restart, ADamagedFileLosesOnlyItsOwnSession) {
  Start(MakeConfig({{"save_interval_seconds", 0}}));
  const Script* script = NewScript(kOperator);
  Follower healthy = Open(script, 2);
  std::vector<Follower> victims = {Open(script, 2), Open(script, 2), Open(script, 2)};
  const fs::path files[] = {SaveToNewFile(victims[0]), SaveToNewFile(victims[1]),
                            SaveToNewFile(victims[2])};
  server_->Stop();
  fs::resize_file(files[0], fs::file_size(files[0]) / 2);
  WriteFile(files[1], "nothing says whose this was");
  std::string flipped = ReadFile(files[2]);
  flipped[flipped.size() / 2] ^= 1;
  WriteFile(files[2], flipped);

  server_->Restart();
  for (Follower& victim : victims) {
    EXPECT_THAT(victim.Advance(client()), IsRefused(Reason::kSessionLost));
    Follower successor{script, victim.id};
    EXPECT_THAT(successor.Advance(client()), IsRefused(Reason::kSessionLost));
    EXPECT_THAT(victim.Close(client()), IsOk());
    EXPECT_THAT(successor.Finish(client()), IsOk());
  }
  for (const fs::path& file : files) EXPECT_THAT(server_->log(), HasSubstr(file.filename()));
  EXPECT_THAT(healthy.Finish(client()), IsOk());
}

TEST_P(Restart, ANewerFileStopsTheStartAndCostsNothing) {
  Start(MakeConfig({{"save_interval_seconds", 0}}));
  Follower follower = Open(NewScript(kOperator), 2);
  const fs::path file = SaveToNewFile(follower);
  server_->Stop();
  const std::string good = ReadFile(file);
  WriteFile(file, absl::StrReplaceAll(good, {{R"(format":"1")", R"(format":"9")"}}));
  const Flags flags = {{"--config", WriteConfig(MakeConfig(), root_.path())},
                       {"--state-dir", state_dir_}};
  EXPECT_THAT(Process("rondo-server", ServerArguments(flags)).Wait(),
              FailsWith(file.filename().string(), "newer format"));
  WriteFile(file, good);
  server_->Restart();
  EXPECT_THAT(follower.Finish(client()), IsOk());
}

TEST_P(Restart, SessionsAreUnknownUnderOtherWeightsAndReturnWithTheirOwn) {
  Start(MakeConfig());
  Follower follower = Open(NewScript(kOperator), 3);
  Config retrained = MakeConfig();
  retrained.models[kOperator] = MakeOperator(/*seed=*/2);
  Start(retrained);
  EXPECT_THAT(follower.Advance(client()), IsRefused(Reason::kUnknownSession));
  Open(NewScript(kOperator), 1, follower.id);
  Start(MakeConfig());
  EXPECT_THAT(follower.Finish(client()), IsOk());
}

TEST_P(Restart, TheSameWeightsFindTheirSessionsUnderAnotherName) {
  Start(MakeConfig());
  const Follower follower = Open(NewScript(kOperator), 3);
  const Follower closed = Open(follower.script, 1);
  ASSERT_THAT(closed.Close(client()), IsOk());
  const client::Snapshot before = client().ExportSession(kOperator, follower.id).value();
  Config renamed = MakeConfig();
  renamed.models = {{"renamed", MakeOperator()}};
  Start(renamed);
  EXPECT_EQ(client().GetSession("renamed", follower.id).value().epoch, follower.epoch);
  EXPECT_TRUE(client().ExportSession("renamed", follower.id).value().bytes == before.bytes);
  EXPECT_THAT(client().GetSession("renamed", closed.id), IsRefused(Reason::kSessionClosed));
}

// A server wrote these files, which must never change, and every later one must read them. The
// session took 4 tokens and then a draft of 3, was kept and exported, and the server was stopped.
TEST_P(Restart, FilesOfVersionOneStayReadable) {
  const OperatorSpec spec{.family = Family::kGla,
                          .dtype = DType::kFp32,
                          .key_heads = 1,
                          .value_heads = 1,
                          .key_dim = 4,
                          .value_dim = 3};
  fs::create_directories(state_dir_);
  fs::copy(DataFolder() / "state/v1-folder", state_dir_);
  Start({.models = {{"gla", {spec}}}});
  const client::Snapshot snapshot = {7, ReadFile(DataFolder() / "state/v1.safetensors")};
  EXPECT_EQ(client().ImportSession("gla", "copy", snapshot).value().position, 7);
  const auto values = [](const client::Snapshot& of) {
    return Widen(DType::kFp32, client::StateOf(of).value().at(0).data);
  };
  EXPECT_EQ(values(client().ExportSession("gla", "copy").value()), values(snapshot));
  EXPECT_EQ(FindMismatch(values(client().ExportSession("gla", "ada").value()), values(snapshot), 1,
                         RecurrentTolerance(DType::kFp32).state),
            std::nullopt);

  const client::SessionInfo info = client().GetSession("gla", "ada").value();
  EXPECT_TRUE(info.kept);
  EXPECT_EQ(info.position, 7);
  EXPECT_EQ(info.rewindable_tokens, 3);
  EXPECT_THAT(Send({.model = "gla",
                    .session = "ada",
                    .epoch = info.epoch,
                    .position = 4,
                    .request_id = "last"}),
              IsRefused(Reason::kReplyLost));

  // Its draft can be rewound, and it outlives being saved again in today's format.
  EXPECT_THAT(client::Session::Resume(client(), server_->Model("gla"), "ada").value().Rewind(1),
              IsOk());
  StopAndStart();
  EXPECT_EQ(client().GetSession("gla", "ada").value().rewindable_tokens, 2);
}

TEST_P(Restart, AnIdIsNeverAPath) {
  Start(MakeConfig());
  const Script* script = NewScript(kOperator);
  const auto count_files = [&] {
    return std::distance(fs::recursive_directory_iterator(root_.path()), {});
  };
  const int64_t before = count_files();
  std::vector<Follower> followers;
  for (const std::string& id : std::vector<std::string>{
           "../up", root_ / "absolute", ".", "..", "lock", "a", "A", std::string("a\0b", 3),
           "line\nbreak \"é\" \\n", std::string(256, '/')}) {
    followers.push_back(Open(script, 1 + followers.size() % 5, id));
    EXPECT_THAT(followers.back().Save(client()), IsOk());
  }
  EXPECT_EQ(SessionFiles().size(), followers.size());
  EXPECT_EQ(count_files(), before + followers.size());
  StopAndStart();
  for (Follower& follower : followers) EXPECT_THAT(follower.Finish(client()), IsOk());
}

TEST_P(Restart, TwoServersCannotShareAFolder) {
  Start(MakeConfig());
  Follower follower = Open(NewScript(kOperator), 2);
  fs::create_directory_symlink(state_dir_, root_ / "alias");
  EXPECT_THAT(Process("rondo-server", ServerArguments({{"--state-dir", root_ / "alias"}})).Wait(),
              FailsWith("alias", "in use by another server"));
  StopAndStart();
  EXPECT_THAT(follower.Finish(client()), IsOk());
}

}  // namespace
}  // namespace rondo::test
