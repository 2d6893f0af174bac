// Sessions of a language model through a proxy that breaks streams, and through restarts.
#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "client/session.h"
#include "tests/client/lossy_proxy.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using enum Fault;
using client::Finish;
using client::Generated;
using client::GenerateOptions;
using client::Readout;
using client::Reason;
using client::Session;
using std::chrono::milliseconds;
using std::chrono::minutes;
using std::chrono::system_clock;
using testing::ElementsAre;
using Ids = std::vector<int32_t>;

constexpr std::array<int32_t, 3> kPrompt = {3, 1, 4};

GenerateOptions Draw(int64_t tokens) {
  return {.max_tokens = tokens, .sampling = {.temperature = 1, .seed = 7}, .ignore_eos = true};
}

class Generation : public testing::Test {
 protected:
  Session NewSession(int attempts) const {
    const client::Client client(proxy_.address(), {.max_attempts = attempts, .first_pause = {}});
    return {client, model_, client::NewRequestId()};
  }

  // A session that goes straight to the server, with the default policy.
  Session Direct() const {
    return {client::Client(server_.address()), model_, client::NewRequestId()};
  }

  // The session holds the prompt and these tokens, which are those of an undisturbed generation.
  void ExpectHolds(Session& session, const Ids& ids) const {
    Session baseline = Direct();
    EXPECT_EQ(baseline.Generate(kPrompt, Draw(std::ssize(ids))).token_ids, ids);
    EXPECT_EQ(session.position(), baseline.position());
    EXPECT_EQ(session.Generate({}, Draw(3)).token_ids, baseline.Generate({}, Draw(3)).token_ids);
    EXPECT_TRUE(session.Export().value().bytes == baseline.Export().value().bytes);
  }

  const TemporaryFolder state_;
  // With so few unsent tokens, a first response is never all of a generation that a test cuts.
  TestServer server_{{.checkpoints = {{"m", SmallCheckpoint()}},
                      .limits = {{"max_message_bytes", 16 << 10},
                                 {"max_unsent_tokens", 32},
                                 {"max_generate_tokens", kMostGenerateTokens}}},
                     Device::kCpu,
                     {{"--state-dir", state_.path()}}};
  LossyProxy proxy_{server_.address()};
  const client::ModelInfo model_ = server_.Model("m");
};

TEST_F(Generation, ResumesWithoutLosingOrRepeatingAToken) {
  const std::vector<std::vector<Fault>> plans = {
      std::vector(100, kCut), {kLoseRequest, kCut, kOverload, kLoseReply}, {kExpire}};
  for (const std::vector<Fault>& plan : plans) {
    Session session = NewSession(4);
    ASSERT_THAT(session.Append({}), IsOk());
    proxy_.Plan(plan);
    proxy_.TakeDeadlines();
    Ids streamed;
    GenerateOptions options = Draw(100);
    options.on_tokens = [&](auto ids) { streamed.insert(streamed.end(), ids.begin(), ids.end()); };
    const Generated generated = session.Generate(kPrompt, options);
    proxy_.Plan({});
    EXPECT_THAT(generated.status, IsOk());
    EXPECT_EQ(generated.finish, Finish::kLength);
    EXPECT_EQ(generated.token_ids, streamed);
    EXPECT_EQ(generated.log_probabilities.size(), 100);
    EXPECT_THAT(proxy_.TakeDeadlines(),
                testing::Each(testing::Lt(system_clock::now() + minutes(2))))
        << "a stream that stalled would be waited for beyond the timeout";
    ExpectHolds(session, streamed);
  }
}

TEST_F(Generation, WithoutASessionAStalledStreamIsReported) {
  const client::Client client(proxy_.address(), {.timeout = milliseconds(300), .max_attempts = 1});
  proxy_.Plan({kStall});
  EXPECT_EQ(client::Generate(client, model_, kPrompt, Draw(model_.max_generate_tokens)).status,
            absl::DeadlineExceededError("the stream stalled for longer than the timeout"));
}

TEST_F(Generation, StoppingReturnsTheTokensThatHadNotArrived) {
  Session session = NewSession(1);
  proxy_.Plan({kNone, kStall});
  int deliveries = 0;
  GenerateOptions options = Draw(model_.max_generate_tokens);
  options.on_tokens = [&](auto) { ++deliveries; };
  options.should_stop = [&] { return deliveries > 0; };
  const Generated generated = session.Generate(kPrompt, options);
  EXPECT_THAT(generated.status, IsOk());
  EXPECT_EQ(generated.finish, Finish::kUnfinished);
  EXPECT_EQ(deliveries, 2);
  ExpectHolds(session, generated.token_ids);
}

TEST_F(Generation, RecoverFindsWhatABrokenStreamLeftBehind) {
  for (const Fault fault : {kCut, kLoseReply}) {
    Session session = NewSession(1);
    proxy_.Plan({kNone, fault});
    Generated first = session.Generate(kPrompt, Draw(300));
    EXPECT_THAT(first.status, IsInDoubt(absl::StatusCode::kUnavailable));
    EXPECT_THAT(session.AppendTokens(kPrompt).status, testing::Not(IsOk()));
    const Generated rest = session.Recover();
    EXPECT_THAT(rest.status, IsOk());
    EXPECT_THAT(rest.token_ids, testing::Not(testing::IsEmpty()));
    EXPECT_THAT(session.Recover().token_ids, testing::IsEmpty());
    first.token_ids.insert(first.token_ids.end(), rest.token_ids.begin(), rest.token_ids.end());
    ExpectHolds(session, first.token_ids);
  }
}

TEST_F(Generation, RecoverFindsNothingOfARequestThatWasLost) {
  Session session = NewSession(1);
  const Ids ids = session.Generate(kPrompt, Draw(5)).token_ids;
  proxy_.Plan({kLoseRequest});
  EXPECT_THAT(session.Generate({}, Draw(5)).status, IsInDoubt(absl::StatusCode::kUnavailable));
  const Generated rest = session.Recover();
  EXPECT_THAT(rest.status, IsOk());
  EXPECT_THAT(rest.token_ids, testing::IsEmpty());
  ExpectHolds(session, ids);
}

TEST_F(Generation, LongPromptsAreSplitLikeAppendsAndGiveOneRowOfLogits) {
  Ids text(2 * model_.max_append_tokens + 3, 5);
  Session appended = Direct();
  Session prompted = Direct();
  const client::Progress progress = appended.AppendTokens(text, {.readout = Readout::kLogits});
  EXPECT_THAT(progress.outputs.at(0).shape, ElementsAre(1, model_.vocabulary_size));
  EXPECT_EQ(prompted.Generate(text, Draw(9)).token_ids, appended.Generate({}, Draw(9)).token_ids);
  EXPECT_EQ(prompted.position(), std::ssize(text) + 9);
  EXPECT_THAT(appended.AppendTokens(text, {.readout = Readout::kHidden}).outputs.at(0).shape,
              ElementsAre(std::ssize(text), 64));

  // None of a long prompt is sent if its end, or a setting, is bad.
  Session refused = Direct();
  EXPECT_THAT(refused.Generate(text, Draw(0)).status, IsRefused(Reason::kBadRequest));
  text.back() = -1;
  EXPECT_THAT(refused.Generate(text, Draw(1)).status, IsRefused(Reason::kBadValue, "id -1"));
  EXPECT_EQ(refused.epoch(), 0);
}

TEST_F(Generation, StopsAtTheEndOfTheTextUnlessToldNotTo) {
  GenerateOptions options = Draw(1000);
  options.sampling.temperature = 10;
  Ids expected = Direct().Generate(kPrompt, options).token_ids;
  ASSERT_EQ(expected.size(), 1000);
  expected.resize(std::ranges::find(expected, kStopId) - expected.begin() + 1);
  const Generated generated =
      Direct().Generate(kPrompt, {.max_tokens = 1000, .sampling = options.sampling});
  EXPECT_EQ(generated.finish, Finish::kStopToken);
  EXPECT_EQ(generated.token_ids, expected);
}

TEST_F(Generation, WithNoSeedARetryGetsTheSameTokensAndANewRequestDoesNot) {
  const GenerateOptions options{
      .max_tokens = 30, .sampling = {.temperature = 10}, .ignore_eos = true};
  Session session = NewSession(1);
  proxy_.Plan({kNone, kLoseReply});
  EXPECT_THAT(session.Generate(kPrompt, options).status, IsInDoubt(absl::StatusCode::kUnavailable));
  const Ids drawn = server_.client().GetGeneration("m", session.id()).value().drawn.token_ids;
  EXPECT_EQ(session.Generate(kPrompt, options).token_ids, drawn);
  EXPECT_EQ(session.position(), 33);
  EXPECT_NE(Direct().Generate(kPrompt, options).token_ids, drawn);
}

TEST_F(Generation, WithoutASessionABrokenStreamStartsAgainAndRepeatsNothing) {
  GenerateOptions options = Draw(500);
  options.sampling.frequency_penalty = 0.5;
  options.controls = {.logit_bias = {{1, 2}, {2, 1}}, .top_tokens = 2};
  const Generated expected = Direct().Generate(kPrompt, options);
  ASSERT_EQ(expected.top_tokens.size(), 500);

  const client::Client client(proxy_.address(), {.first_pause = {}});
  options.controls.prompt_top_tokens = 1;
  proxy_.Plan({kCut, kCut});
  const Generated generated = client::Generate(client, model_, kPrompt, options);
  EXPECT_THAT(generated.status, IsOk());
  EXPECT_EQ(generated.token_ids, expected.token_ids);
  EXPECT_EQ(generated.top_tokens, expected.top_tokens);
  EXPECT_EQ(generated.prompt_top_tokens.size(), kPrompt.size());

  options.sampling.seed.reset();
  proxy_.Plan({kCut});
  EXPECT_EQ(client::Generate(client, model_, kPrompt, options).token_ids.size(), 500);
}

TEST_F(Generation, RidesOutARestart) {
  // The generation may finish before the stop, so this repeats until the new server has drawn part
  // of it.
  EXPECT_TRUE(Eventually([&] {
    Session session = Direct();
    GenerateOptions options = Draw(1000);
    std::promise<void> started;
    options.on_tokens = [&, first = true](auto) mutable {
      if (std::exchange(first, false)) started.set_value();
    };
    std::future<Generated> generated =
        std::async(std::launch::async, [&] { return session.Generate(kPrompt, options); });
    started.get_future().wait();
    server_.Stop();
    server_.Restart();
    const Generated result = generated.get();
    EXPECT_THAT(result.status, IsOk());
    EXPECT_EQ(result.token_ids.size(), 1000);
    const bool resumed = server_.Metric("rondo_batch_tokens_sum") > 0;
    ExpectHolds(session, result.token_ids);
    return resumed;
  }));
}

TEST_F(Generation, ACrashIsReportedWithThePositionOfTheLastSave) {
  Session session = Direct();
  const Ids saved = session.Generate(kPrompt, Draw(4)).token_ids;
  ASSERT_THAT(session.Save(), IsOk());
  GenerateOptions options = Draw(model_.max_generate_tokens);
  options.on_tokens = [&, first = true](auto) mutable {
    if (!std::exchange(first, false)) return;
    server_.End(SIGKILL);
    server_.Restart();
  };
  for (const absl::Status& status :
       {session.Generate({}, options).status, session.Recover().status,
        session.AppendTokens(kPrompt).status, session.Save(), session.Fork("child").status()}) {
    EXPECT_THAT(status, IsRefused(Reason::kRolledBack));
    EXPECT_EQ(client::PositionOf(status), 7);
  }
  EXPECT_THAT(server_.Command({"status", "--session", session.id()}), Prints("rolled back"));
  EXPECT_THAT(
      server_.Command({"append", "--session", session.id(), "--token-ids", "1", "--position", "9"}),
      FailsWith("FAILED_PRECONDITION", "fell back to its last save, at position 7"));
  Session resumed = Session::Resume(server_.client(), model_, session.id()).value();
  ExpectHolds(resumed, saved);
}

class LongPrompt : public testing::Test {
 protected:
  Session NewSession() const {
    return {client::Client(proxy_.address(), {.timeout = minutes(1)}), server_.Model("m"), "s"};
  }

  TestServer server_{
      Config{.checkpoints = {{"m", SmallCheckpoint()}}, .limits = {{"reply_cache_bytes", 0}}}};
  LossyProxy proxy_{server_.address()};
  const Ids text_ = Ids(1030, 5);
};

TEST_F(LongPrompt, OnACpuGoesInShortMessagesThatMayOutlastTheTimeout) {
  std::vector<int64_t> reports;
  const auto start = system_clock::now();
  const client::Progress progress = NewSession().AppendTokens(
      text_, {.on_progress = [&](int64_t done) { reports.push_back(done); }});
  EXPECT_THAT(progress, IsOk());
  EXPECT_THAT(reports, ElementsAre(512, 1030));
  const auto over_three_timeouts = testing::Gt(start + minutes(3));
  EXPECT_THAT(proxy_.TakeDeadlines(), ElementsAre(over_three_timeouts, over_three_timeouts));
}

TEST_F(LongPrompt, GoesOnPastALostReplyThatHadNoOutputs) {
  Session session = NewSession();
  proxy_.Plan({kLoseReply});
  const client::Progress progress = session.AppendTokens(text_, {.readout = Readout::kLogits});
  EXPECT_THAT(progress, IsOk());
  EXPECT_EQ(progress.outputs.at(0).shape.at(0), 1);
  EXPECT_EQ(session.position(), 1030);
}

}  // namespace
}  // namespace rondo::test
