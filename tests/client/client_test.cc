// The client library against a real server, through a proxy that loses messages.
#include "tests/client/client_test.h"

#include <sys/wait.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <iterator>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "client/pipeline.h"
#include "client/retry.h"
#include "client/session.h"
#include "safetensors/safetensors.h"

namespace rondo::test {
namespace {

using enum Fault;
using client::Reason;
using client::Step;
using std::chrono::minutes;
using std::chrono::system_clock;
using testing::Each;
using testing::ElementsAre;
using testing::Field;

constexpr auto kUnavailable = absl::StatusCode::kUnavailable;

TEST_F(ClientTest, RetriesRepeatTheRequestId) {
  Session session = NewSession(5);
  proxy_.Plan({kLoseRequest, kOverload, kLoseStatus, kLoseReply});
  const std::string outputs = Output(session.Append(text_.Slice(0, 20)));
  const std::vector<Seen> seen = proxy_.TakeSeen();
  ASSERT_EQ(seen.size(), 5);
  EXPECT_THAT(seen, Each(Field(&Seen::request_id, seen[0].request_id)));
  ExpectAppliedOnce(session, outputs, 20, {});
}

TEST_F(ClientTest, RetriesAreBoundedAndVerdictsAreFinal) {
  Session session = NewSession(3);
  proxy_.Plan({kOverload, kOverload, kOverload});
  EXPECT_THAT(session.Append({}), IsRefused(Reason::kOverloaded));
  EXPECT_EQ(proxy_.TakeSeen().size(), 3);

  Tokens bad(spec_, 1, 1);
  bad.Set(Role::kGate, 0, 0, 1);
  EXPECT_THAT(session.Append(Inputs(spec_, bad).views()), IsRefused(Reason::kBadValue));
  EXPECT_EQ(proxy_.TakeSeen().size(), 1);
}

TEST_F(ClientTest, AnAppendStaysInDoubtIfItsRetriesMeetOverload) {
  proxy_.Plan({kLoseReply, kOverload, kOverload});
  EXPECT_THAT(NewSession(3).Append(text_.Slice(0, 1)), IsInDoubt(kUnavailable));
}

TEST_F(ClientTest, TokensInDoubtCanBeSentAgain) {
  for (const Fault fault : {kLoseRequest, kLoseReply}) {
    Session session = NewSession(1, client::NewRequestId());
    std::string outputs;
    for (const int64_t position : {0, 10}) {
      proxy_.Plan({fault});
      EXPECT_THAT(session.Append(text_.Slice(position, 10)), IsInDoubt(kUnavailable));
      EXPECT_EQ(session.position(), position);
      outputs += Output(session.Append(text_.Slice(position, 10)));
    }
    ExpectAppliedOnce(session, outputs, 20, {10});
  }
}

TEST_F(ClientTest, RewindsInDoubtCanBeSentAgain) {
  for (const Fault fault : {kLoseRequest, kLoseReply}) {
    Session session = NewSession(1, client::NewRequestId());
    std::string outputs = Output(session.Append(text_.Slice(0, 8), {.draft = true}));
    outputs.resize(outputs.size() / 2);

    proxy_.Plan({fault, kNone, fault});
    EXPECT_THAT(session.Rewind(2), IsInDoubt(kUnavailable));
    EXPECT_THAT(session.Rewind(2), IsOk());
    EXPECT_THAT(session.Append(text_.Slice(4, 2), {.rewind = 2}), IsInDoubt(kUnavailable));
    outputs += Output(session.Append(text_.Slice(4, 2), {.rewind = 2}));
    ExpectAppliedOnce(session, outputs, 6, {1});
  }
}

TEST_F(ClientTest, OnlyTheFirstPieceCarriesTheRewind) {
  Session session = NewSession(1);
  ASSERT_THAT(session.Append(text_.Slice(100, 3), {.draft = true}), IsOk());
  const Progress progress = session.Append(text_.Slice(0, 30), {.split = {10}, .rewind = 3});
  ExpectAppliedOnce(session, Output(progress), 30, {10});
}

TEST_F(ClientTest, OtherTokensAreNeverMistakenForThoseInDoubt) {
  Session session = NewSession(1);
  ASSERT_THAT(session.Append({}), IsOk());
  proxy_.Plan({kLoseReply});
  EXPECT_THAT(session.Append(text_.Slice(0, 10)), IsInDoubt(kUnavailable));
  EXPECT_THAT(session.Append(text_.Slice(50, 10)), IsRefused(Reason::kWrongPosition));
  EXPECT_EQ(session.position(), 0);
  EXPECT_EQ(Session::Resume(Connect(1), model_, "s").value().position(), 10);
}

TEST_F(ClientTest, EqualTokensInARowAreSeparateAppends) {
  Session session = NewSession(1);
  for (const int64_t count : {0, 0, 1, 1, 0})
    EXPECT_THAT(session.Append(text_.Slice(0, count)), IsOk());
  std::set<std::string> ids;
  for (const Seen& seen : proxy_.TakeSeen()) ids.insert(seen.request_id);
  EXPECT_EQ(ids.size(), 5);
  EXPECT_EQ(session.position(), 2);
}

TEST_F(ClientTest, ATimeoutLeavesAnAppendInDoubt) {
  const client::Client client = Connect(3, milliseconds(200));
  Session session(client, model_, "s");
  proxy_.Plan({kStall, kStall});
  EXPECT_THAT(session.Append(text_.Slice(0, 1)), IsInDoubt(absl::StatusCode::kDeadlineExceeded));
  client::Pipeline pipeline(client);
  pipeline.Send({{Step{&session, text_.Slice(0, 1)}}});
  EXPECT_THAT(pipeline.Receive(), ElementsAre(IsInDoubt(absl::StatusCode::kDeadlineExceeded)));
  EXPECT_EQ(session.position(), 0);
}

TEST_F(ClientTest, PiecesAreCutAtMultiplesOfTheLongestAppend) {
  client::ModelInfo model = model_;
  model.max_append_tokens = 40;
  Session session(Connect(1), model, "s");
  const std::string outputs = Output(session.Append(text_.Slice(0, 200), {.split = {1, 90}}));
  std::vector<int64_t> lengths;
  for (const Seen& seen : proxy_.TakeSeen()) lengths.push_back(seen.tokens);
  EXPECT_THAT(lengths, ElementsAre(1, 40, 40, 10, 40, 40, 10, 19));
  ExpectAppliedOnce(session, outputs, 200, lengths);
}

TEST_F(ClientTest, FailurePartWayGivesTheOutputsSoFar) {
  Session session = NewSession(1);
  proxy_.Plan({kNone, kNone, kLoseReply});
  const Progress progress = session.Append(text_.Slice(0, 100), {.split = {20}});
  EXPECT_THAT(progress, IsInDoubt(kUnavailable));
  EXPECT_EQ(progress.tokens, 40);
  EXPECT_EQ(session.position(), 40);
  EXPECT_THAT(progress.outputs.at(0).shape, ElementsAre(40, 2, 16));
  const std::string rest = Output(session.Append(text_.Slice(40, 60), {.split = {20}}));
  ExpectAppliedOnce(session, progress.outputs.at(0).data + rest, 100, {20});
}

TEST_F(ClientTest, BadInputsAreNeverSent) {
  Session session = NewSession(1);
  std::vector<client::TensorView> inputs = text_.Slice(0, 5);
  EXPECT_THAT(session.Append(inputs, {.split = {0}}), IsRefused(Reason::kBadRequest, "split"));
  inputs.push_back({.name = "extra"});
  EXPECT_THAT(session.Append(inputs), IsRefused(Reason::kBadTensor, "extra"));
  inputs.pop_back();
  inputs[2].data = inputs[2].data.subspan(1);
  EXPECT_THAT(session.Append(inputs), IsRefused(Reason::kBadTensor, "bytes"));
  inputs[1] = text_.Slice(0, 4)[1];
  EXPECT_THAT(session.Append(inputs), IsRefused(Reason::kBadTensor, "[4, 1, 32]"));
  EXPECT_THAT(proxy_.TakeSeen(), testing::IsEmpty());
}

TEST_F(ClientTest, CallsNameTheirFirstSessionForProxies) {
  Session session = NewSession(1, "a-Z_0.~ é/%\n");
  Session other = NewSession(1, "other");
  ASSERT_THAT(session.Append({}), IsOk());
  client::Pipeline pipeline(Connect(1));
  pipeline.Send({{Step{&session}}});
  ASSERT_THAT(pipeline.Receive(), Each(IsOk()));
  EXPECT_THAT(proxy_.TakeSeen(), Each(Field(&Seen::route, "a-Z_0.~%20%C3%A9%2F%25%0A")));
  ASSERT_THAT(client::AppendAll(Connect(1), {{Step{&other}, Step{&session}}}), Each(IsOk()));
  EXPECT_THAT(proxy_.TakeSeen(), Each(Field(&Seen::route, "other")));
}

TEST_F(ClientTest, ExportImportAndCloseSurviveLostReplies) {
  Session session = NewSession(3);
  const std::string first = Output(session.Append(text_.Slice(0, 10)));
  proxy_.Plan({kOverload, kCut, kNone, kLoseReply, kNone, kLoseReply});
  const client::Snapshot snapshot = session.Export().value();
  Session copy = Session::Import(Connect(3), model_, "copy", snapshot).value();
  EXPECT_THAT(session.Close(), IsOk());
  ExpectAppliedOnce(copy, first + Output(copy.Append(text_.Slice(10, 10))), 20, {10});
}

TEST_F(ClientTest, AFileIsReplacedOnlyByAWholeSnapshot) {
  const TemporaryFolder folder;
  const std::string path = folder / "snapshot";
  WriteFile(path, "old");
  Session session = NewSession(1);
  ASSERT_THAT(session.Append(text_.Slice(0, 10)), IsOk());
  proxy_.Plan({kCut, kCut, kNone, kLoseReply});
  EXPECT_THAT(Connect(1).ExportToFile("m", "s", path), IsInDoubt(kUnavailable));
  EXPECT_EQ(ReadFile(path), "old");
  EXPECT_EQ(Connect(2).ExportToFile("m", "s", path).value(), 10);
  EXPECT_EQ(Connect(2).ImportFromFile("m", "copy", path).value().position, 10);
  EXPECT_TRUE(ReadFile(path) == session.Export().value().bytes);
}

TEST_F(ClientTest, AForkInDoubtCanBeRepeated) {
  Session session = NewSession(1);
  EXPECT_THAT(session.Fork("child"), IsRefused(Reason::kUnknownSession, "not open"));
  const std::string outputs = Output(session.Append(text_.Slice(0, 10)));
  // The second round is a new request, with the same arguments.
  for (int round = 0; round < 2; ++round) {
    proxy_.Plan({kLoseReply});
    EXPECT_THAT(session.Fork("child"), IsInDoubt(kUnavailable));
    const Session child = session.Fork("child").value();
    ExpectAppliedOnce(child, outputs, 10, {});
    ASSERT_THAT(child.Close(), IsOk());
  }
}

TEST_F(ClientTest, OnlyAServerThatHasAnsweredIsWaitedFor) {
  const client::Client client(proxy_.address(), {.first_contact = {}});
  proxy_.Plan({kLoseRequest, kNone, kLoseRequest});
  Session session(client, model_, "s");
  EXPECT_THAT(session.Append({}), IsInDoubt(kUnavailable));
  EXPECT_THAT(session.Append({}), IsOk());
  EXPECT_THAT(session.Append({}), IsOk());
  EXPECT_EQ(proxy_.TakeSeen().size(), 4);
}

TEST_F(ClientTest, TheTimeoutStartsAfreshWhileTheServerIsStopping) {
  const milliseconds timeout(10'000);
  const client::Client client(
      proxy_.address(),
      {.timeout = timeout, .first_pause = milliseconds(100), .longest_pause = milliseconds(100)});
  std::vector<Fault> faults(16, kStopping);
  faults.front() = kLoseReply;
  proxy_.Plan(faults);
  Session session(client, model_, "s");
  const auto first_deadline = system_clock::now() + timeout;
  const std::string outputs = Output(session.Append(text_.Slice(0, 5)));
  ExpectAppliedOnce(session, outputs, 5, {});
  // 15 pauses of at least 50 ms came before the last refusal. gRPC may itself add 3% to a timeout.
  EXPECT_GT(proxy_.TakeDeadlines().back(), first_deadline + milliseconds(700));
}

TEST(Retry, AServerThatIsStoppingIsWaitedForPastTheTimeout) {
  const std::atomic<bool> reached = true;
  int attempts = 0;
  const auto attempt = [&](client::Deadline deadline) {
    if (++attempts > 1) return absl::OkStatus();
    std::this_thread::sleep_until(deadline);
    return client::Failure(kUnavailable, Reason::kShuttingDown, "stopping");
  };
  EXPECT_THAT(client::Retry({.timeout = std::chrono::milliseconds(500), .first_pause = {}}, reached,
                            /*effort=*/0, attempt),
              IsOk());
}

TEST_F(ClientTest, KeepalivesDetectASilentConnection) {
  ASSERT_EQ(kill(server_.pid(), SIGSTOP), 0);
  // Its threads go on answering until the signal has reached them all.
  ASSERT_EQ(waitpid(server_.pid(), nullptr, WUNTRACED), server_.pid());
  EXPECT_THAT(server_.client().GetSession("m", "s"), IsInDoubt(kUnavailable));
  ASSERT_EQ(kill(server_.pid(), SIGCONT), 0);
  EXPECT_TRUE(Eventually([&] { return server_.client().ListModels().ok(); }));
}

TEST_F(ClientTest, ASnapshotTimesOutOnlyIfItStalls) {
  Session session = NewSession(1);
  ASSERT_THAT(session.Append(text_.Slice(0, 10)), IsOk());
  const client::Snapshot snapshot = session.Export().value();
  proxy_.Plan({kSlow, kStall, kStall});
  const milliseconds timeout(3000);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(Connect(1, timeout).ExportSession("m", "s").value().bytes == snapshot.bytes);
  EXPECT_GT(std::chrono::steady_clock::now() - start, timeout);
  const client::Client hasty = Connect(1, milliseconds(250));
  const auto timed_out = IsInDoubt(absl::StatusCode::kDeadlineExceeded);
  EXPECT_THAT(hasty.ExportSession("m", "s"), timed_out);
  EXPECT_THAT(hasty.ImportSession("m", "copy", snapshot), timed_out);
}

TEST_F(ClientTest, ASessionThatFailedToOpenDoesNotCloseAnotherWithItsId) {
  Session owner = NewSession(1);
  ASSERT_THAT(owner.Append({}), IsOk());
  Session latecomer = NewSession(1);
  EXPECT_THAT(latecomer.Append({}), IsRefused(Reason::kSessionExists));
  EXPECT_THAT(latecomer.Close(), IsOk());
  EXPECT_THAT(owner.Append(text_.Slice(0, 1)), IsOk());
}

TEST_F(ClientTest, PipelineAppliesEveryTokenOnceThroughRandomFaults) {
  constexpr Fault kFaults[] = {kLoseRequest, kLoseReply, kLoseStatus, kOverload};
  for (int seed = 0; seed < 4; ++seed) {
    std::mt19937 random(seed);
    std::vector<Fault> faults(300);
    for (Fault& fault : faults) {
      fault = random() % 5 == 0 ? kFaults[random() % std::size(kFaults)] : kNone;
    }
    proxy_.Plan(faults);

    Session a = NewSession(20, client::NewRequestId());
    Session b = NewSession(20, client::NewRequestId());
    client::Pipeline pipeline(Connect(20));
    std::string outputs_a;
    std::string outputs_b;
    for (int64_t i = 0; i < 100 || pipeline.pending() > 0;) {
      if (i < 100 && pipeline.pending() < 8) {
        pipeline.Send({{Step{&a, text_.Slice(i, 1)}, Step{&b, text_.Slice(3 * i, 3)}}});
        ++i;
      } else {
        const std::vector<client::AppendResult> results = pipeline.Receive();
        outputs_a += Output(results.at(0));
        outputs_b += Output(results.at(1));
      }
    }
    ExpectAppliedOnce(a, outputs_a, 100, {1});
    ExpectAppliedOnce(b, outputs_b, 300, {3});
  }
}

TEST_F(ClientTest, PipelineGoesOnFromThePositionAfterARefusal) {
  Session session = NewSession(3);
  Tokens tokens(spec_, 1, 1);
  tokens.Set(Role::kGate, 0, 0, 1);
  const Inputs bad(spec_, tokens);
  client::Pipeline pipeline(Connect(3));
  for (const auto& inputs : {text_.Slice(0, 1), bad.views(), text_.Slice(2, 1)}) {
    pipeline.Send({{Step{&session, inputs}}});
  }
  std::string outputs = Output(pipeline.Receive().at(0));
  EXPECT_THAT(pipeline.Receive(), ElementsAre(IsRefused(Reason::kBadValue)));
  pipeline.Send({{Step{&session, text_.Slice(1, 1)}}});
  EXPECT_THAT(pipeline.Receive(), ElementsAre(IsRefused(Reason::kWrongPosition)));
  outputs += Output(pipeline.Receive().at(0));
  ExpectAppliedOnce(session, outputs, 2, {1});
}

TEST_F(ClientTest, TokensOfAnAbandonedPipelineCanBeSentAgain) {
  Session session = NewSession(1);
  ASSERT_THAT(session.Append({}), IsOk());
  {
    client::Pipeline pipeline(Connect(1));
    proxy_.Plan({kStall});
    pipeline.Send({{Step{&session, text_.Slice(0, 5)}}});
    ASSERT_TRUE(Eventually([&] { return server_.client().GetSession("m", "s")->position == 5; }));
  }
  EXPECT_EQ(session.position(), 0);
  const std::string outputs = Output(session.Append(text_.Slice(0, 5)));
  ExpectAppliedOnce(session, outputs, 5, {});
}

TEST_F(ClientTest, CommandTellsHowToGoOnAfterDoubt) {
  const TemporaryFolder folder;
  ASSERT_THAT(server_.Command({"sample", "--tokens", "9", "--output", folder / "in"}), Succeeds());
  proxy_.Plan({kNone, kLoseReply, kExpire});
  const auto start = system_clock::now();
  EXPECT_THAT(AppendByCommand(folder), FailsWith("may have committed", "--position 4"));
  EXPECT_GT(proxy_.TakeDeadlines().at(2), start + minutes(9)) << "--timeout was not applied";
}

class ClientWithoutReplyCache : public ClientTest {
 protected:
  ClientWithoutReplyCache() : ClientTest(SmallConfig({{"reply_cache_bytes", 0}})) {}
};

TEST_F(ClientWithoutReplyCache, LostOutputStillMovesThePosition) {
  Session session = NewSession(2);
  proxy_.Plan({kLoseReply});
  const Progress progress = session.Append(text_.Slice(0, 100));
  EXPECT_THAT(progress, IsRefused(Reason::kReplyLost));
  EXPECT_EQ(progress.tokens, 100);
  EXPECT_EQ(progress.outputs.at(0).shape.at(0), 0);
  EXPECT_EQ(session.position(), 100);
  EXPECT_THAT(session.Append(text_.Slice(100, 1)), IsOk());
}

TEST_F(ClientWithoutReplyCache, CommandCountsTheTokensOfALostReply) {
  const TemporaryFolder folder;
  ASSERT_THAT(server_.Command({"sample", "--tokens", "12", "--output", folder / "in"}), Succeeds());
  proxy_.Plan({kNone, kLoseReply});
  EXPECT_THAT(AppendByCommand(folder),
              FailsWith("position 8 with the first 8 of 12 tokens", "outputs of the first 4 are"));
  EXPECT_EQ(safetensors::File::Open(folder / "out").value().Find("output").value().shape[0], 4);
}

TEST_F(ClientWithoutReplyCache, ALostReplyToARewindStillGivesTheEpoch) {
  Session session = NewSession(2);
  ASSERT_THAT(session.Append(text_.Slice(0, 5), {.draft = true}), IsOk());
  proxy_.Plan({kLoseReply, kNone, kLoseReply});
  EXPECT_THAT(session.Rewind(1), IsOk());
  EXPECT_THAT(session.Append(text_.Slice(2, 2), {.rewind = 2}), IsRefused(Reason::kReplyLost));
  EXPECT_EQ(session.position(), 4);
  EXPECT_THAT(session.Append(text_.Slice(4, 1)), IsOk());
}

}  // namespace
}  // namespace rondo::test
