// Layers and language models over the wire. tests/model checks their arithmetic; here each way of
// asking must agree with the others.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using client::Drawn;
using client::Finish;
using client::Generated;
using client::Readout;
using client::Reason;
using client::SessionGenerate;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pointwise;
using Ids = std::vector<int32_t>;

constexpr char kLanguageModel[] = "mamba2";
constexpr int kVocabulary = CheckpointSpec().vocabulary_size;
constexpr int kHidden = CheckpointSpec().hidden_size;
constexpr double kTolerance = 1e-3;
constexpr client::Sampling kRandom{.temperature = 1, .seed = 7};

Ids Text(int length) {
  Ids ids(length);
  for (int i = 0; i < length; ++i) ids[i] = (i * i + 3 * i + 5) % kVocabulary;
  return ids;
}

std::vector<double> ValuesOf(const client::Progress& progress) {
  EXPECT_THAT(progress, IsOk());
  return Widen(progress.outputs.at(0).dtype, progress.outputs.at(0).bytes());
}

double LogProbability(const std::vector<double>& logits, int32_t id) {
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  return logits.at(id) - std::log(sum);
}

class Language : public DeviceTest {
 protected:
  static TestServer& server() { return SharedServer(GetParam()); }
  static client::Session NewSession() { return server().NewSession(kLanguageModel); }

  SessionGenerate Opening(int64_t max_tokens) const {
    return {.model = kLanguageModel,
            .session = client::NewRequestId(),
            .open = true,
            .request_id = "g",
            .prompt = prompt_,
            .max_tokens = max_tokens,
            .sampling = kRandom,
            .ignore_eos = true};
  }

  // Cancels once `enough` tokens have come.
  static absl::Status Stream(const SessionGenerate& request, Ids& ids,
                             size_t enough = std::numeric_limits<size_t>::max()) {
    return server().client().Generate(request, [&](const Drawn& drawn) {
      ids.insert(ids.end(), drawn.token_ids.begin(), drawn.token_ids.end());
      EXPECT_EQ(drawn.position, request.position + request.prompt.size() + ids.size());
      return ids.size() < enough;
    });
  }

  const Ids prompt_ = Text(20);
};
RONDO_ON_EACH_DEVICE(Language);

TEST_P(Language, ModelsDescribeThemselves) {
  const client::ModelInfo model = server().Model(kLanguageModel);
  EXPECT_EQ(model.kind, "language_model");
  EXPECT_EQ(model.family, "ssd");
  EXPECT_EQ(model.vocabulary_size, kVocabulary);
  EXPECT_THAT(model.stop_token_ids, ElementsAre(kStopId));
  EXPECT_THAT(model.outputs,
              ElementsAre(IsTensor("logits", {kVocabulary}), IsTensor("log_probabilities", {}),
                          IsTensor("hidden", {kHidden})));
  const client::ModelInfo layer = server().Model("mamba2-layer");
  EXPECT_EQ(layer.kind, "layer");
  EXPECT_THAT(layer.inputs, ElementsAre(IsTensor("hidden", {kHidden})));
  EXPECT_THAT(layer.outputs, ElementsAre(IsTensor("output", {kHidden})));
  EXPECT_NE(layer.fingerprint, model.fingerprint);
}

TEST_P(Language, ReadoutsOfASlicedPromptAgreeWithSingleSteps) {
  const Ids text = Text(150);
  client::Session stepped = NewSession();
  std::vector<double> logits(kVocabulary);
  std::vector<double> log_probabilities;
  for (const int32_t& id : text) {
    log_probabilities.push_back(LogProbability(logits, id));
    logits = ValuesOf(stepped.AppendTokens({&id, 1}, {.readout = Readout::kLogits}));
  }
  const std::vector<double> hidden =
      ValuesOf(NewSession().AppendTokens(text, {.split = {1}, .readout = Readout::kHidden}));
  ASSERT_EQ(hidden.size(), text.size() * kHidden);

  for (const auto& [readout, expected] : {std::pair(Readout::kLogits, logits),
                                          {Readout::kLogProbabilities, log_probabilities},
                                          {Readout::kHidden, hidden}}) {
    EXPECT_THAT(ValuesOf(NewSession().AppendTokens(text, {.readout = readout})),
                Pointwise(DoubleNear(kTolerance), expected));
    EXPECT_THAT(ValuesOf(NewSession().AppendTokens({}, {.readout = readout})), IsEmpty());
  }
  EXPECT_THAT(NewSession().AppendTokens(text).outputs, IsEmpty());
  EXPECT_THAT(NewSession().Generate(text, {.max_tokens = 1}).status, IsOk());
  EXPECT_TRUE(Eventually([] { return server().Metric("rondo_staging_used_bytes") == 0; }));
}

TEST_P(Language, ALayerTakesDraftsAndAnySplit) {
  std::vector<float> values(140 * size_t{kHidden});
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  const std::vector<client::TensorView> input = {
      {.name = "hidden", .shape = {140, kHidden}, .data = std::as_bytes(std::span(values))}};
  const std::vector<double> whole = ValuesOf(server().NewSession("mamba2-layer").Append(input));

  client::Session session = server().NewSession("mamba2-layer");
  ASSERT_THAT(session.Append(client::SliceTokens(input, 0, 4), {.draft = true}), IsOk());
  const std::vector<double> rest = ValuesOf(
      session.Append(client::SliceTokens(input, 1, 139), {.split = {1, 63, 3}, .rewind = 3}));
  EXPECT_THAT(rest, Pointwise(DoubleNear(kTolerance),
                              std::vector<double>(whole.begin() + kHidden, whole.end())));

  values[5] = std::numeric_limits<float>::infinity();
  EXPECT_THAT(session.Append(input), IsRefused(Reason::kBadValue, "'hidden'"));
}

TEST_P(Language, GreedyTurnsMatchAClientThatRunsTheLoop) {
  for (const char* model : {kLanguageModel, "gated_deltanet"}) {
    client::Session served = server().NewSession(model);
    client::Session manual = server().NewSession(model);
    std::vector<double> logits;
    for (const Ids& prompt : {prompt_, Ids{}, Text(3)}) {
      const Generated generated = served.Generate(prompt, {.max_tokens = 12, .ignore_eos = true});
      ASSERT_THAT(generated.status, IsOk());
      EXPECT_EQ(generated.finish, Finish::kLength);
      if (!prompt.empty()) {
        logits = ValuesOf(manual.AppendTokens(prompt, {.readout = Readout::kLogits}));
      }
      for (int i = 0; i < 12; ++i) {
        const auto id = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
        ASSERT_EQ(generated.token_ids.at(i), id) << model;
        EXPECT_NEAR(generated.log_probabilities.at(i), LogProbability(logits, id), kTolerance);
        logits = ValuesOf(manual.AppendTokens({&id, 1}, {.readout = Readout::kLogits}));
      }
      EXPECT_TRUE(served.Export().value().bytes == manual.Export().value().bytes) << model;
    }
  }
}

TEST_P(Language, TemperatureSeedTopKTopPAndStopTokensTakeEffect) {
  const auto draw = [&](const client::Sampling& sampling) {
    return NewSession()
        .Generate(prompt_, {.max_tokens = 30, .sampling = sampling, .ignore_eos = true})
        .token_ids;
  };
  const Ids greedy = draw({});
  const Ids random = draw(kRandom);
  EXPECT_NE(random, greedy);
  EXPECT_EQ(draw(kRandom), random);
  EXPECT_NE(draw({.temperature = 1, .seed = 8}), random);
  EXPECT_EQ(draw({.temperature = 1, .top_k = 0xffffffff, .seed = 7}), random);
  EXPECT_EQ(draw({.temperature = 1, .top_k = 1}), greedy);
  EXPECT_EQ(draw({.temperature = 1, .top_p = 1e-6}), greedy);
  EXPECT_EQ(draw({.temperature = 1e-44}), greedy);

  client::Session session = NewSession();
  const Generated stopped = session.Generate(prompt_, {.max_tokens = 30,
                                                       .sampling = kRandom,
                                                       .stop_token_ids = {random.at(9)},
                                                       .ignore_eos = true});
  EXPECT_EQ(stopped.finish, Finish::kStopToken);
  EXPECT_THAT(stopped.token_ids,
              ElementsAreArray(random.begin(), std::ranges::find(random, random[9]) + 1));
  EXPECT_EQ(session.Export().value().position, prompt_.size() + stopped.token_ids.size());
}

TEST_P(Language, ARetryReplaysAndDrawsNothingMore) {
  SessionGenerate request = Opening(600);  // More than max_unsent_tokens.
  Ids all;
  ASSERT_THAT(Stream(request, all), IsOk());
  ASSERT_EQ(all.size(), 600);
  for (const int skip : {0, 100, 600}) {
    request.skip_tokens = skip;
    Ids again(all.begin(), all.begin() + skip);
    EXPECT_THAT(Stream(request, again), IsOk());
    EXPECT_EQ(again, all);
  }

  request.request_id = "another";
  request.skip_tokens = 0;
  const absl::Status refused = Stream(request, all);
  EXPECT_THAT(refused, IsRefused(Reason::kSessionExists));
  EXPECT_EQ(client::PositionOf(refused), 620);
}

TEST_P(Language, ACancelledGenerationCanBeRecoveredAndResumed) {
  SessionGenerate request = Opening(server().Model(kLanguageModel).max_generate_tokens);
  Ids seen;
  ASSERT_THAT(Stream(request, seen, 5), IsRefused(Reason::kCancelled));
  client::LatestGeneration latest;
  ASSERT_TRUE(Eventually([&] {
    latest = server().client().GetGeneration(kLanguageModel, request.session).value();
    return !latest.session.generating;
  }));
  const Ids& held = latest.drawn.token_ids;
  EXPECT_EQ(latest.drawn.finish, Finish::kUnfinished);
  EXPECT_EQ(latest.session.position, prompt_.size() + held.size());

  request.skip_tokens = std::ssize(seen);
  ASSERT_THAT(Stream(request, seen, held.size() + 10), IsRefused(Reason::kCancelled));
  Ids undisturbed;
  ASSERT_THAT(Stream(Opening(std::ssize(seen)), undisturbed), IsOk());
  EXPECT_EQ(seen, undisturbed);
  EXPECT_TRUE(std::equal(held.begin(), held.end(), undisturbed.begin()));
}

TEST_P(Language, BadRequestsChangeNothing) {
  static constexpr int32_t kTooHigh[] = {1, kVocabulary};
  static constexpr int32_t kNegative[] = {-1};
  struct Case {
    Reason reason;
    std::string cause;
    void (*spoil)(SessionGenerate&);
  };
  const std::vector<Case> cases = {
      {Reason::kBadValue, "id 101 at index 1", [](auto& g) { g.prompt = kTooHigh; }},
      {Reason::kBadValue, "id -1", [](auto& g) { g.prompt = kNegative; }},
      {Reason::kBadValue, "stop_token_ids", [](auto& g) { g.stop_token_ids = {kVocabulary}; }},
      {Reason::kTooLarge, "stop_token_ids", [](auto& g) { g.stop_token_ids.resize(257); }},
      {Reason::kBadRequest, "needs a prompt", [](auto& g) { g.prompt = {}; }},
      {Reason::kBadRequest, "max_tokens", [](auto& g) { g.max_tokens = 0; }},
      {Reason::kTooLarge, "max_generate_tokens", [](auto& g) { g.max_tokens = -1; }},
      {Reason::kBadRequest, "skip_tokens", [](auto& g) { g.skip_tokens = 6; }},
      {Reason::kUnknownSession, "", [](auto& g) { g.skip_tokens = 1; }},
      {Reason::kBadRequest, "temperature", [](auto& g) { g.sampling.temperature = -1; }},
      {Reason::kBadRequest, "temperature", [](auto& g) { g.sampling.temperature = std::nanf(""); }},
      {Reason::kBadRequest, "top_p", [](auto& g) { g.sampling.top_p = 0; }},
      {Reason::kBadRequest, "top_p", [](auto& g) { g.sampling.top_p = std::nanf(""); }},
      {Reason::kBadRequest, "is layer", [](auto& g) { g.model = "mamba2-layer"; }},
      {Reason::kUnknownModel, "nope", [](auto& g) { g.model = "nope"; }},
  };
  for (const auto& [reason, cause, spoil] : cases) {
    SessionGenerate request = Opening(5);
    spoil(request);
    Ids ids;
    EXPECT_THAT(Stream(request, ids), IsRefused(reason, cause));
    EXPECT_THAT(server().client().GetSession(kLanguageModel, request.session),
                IsRefused(Reason::kUnknownSession));
  }

  const auto opening = [](const std::string& model, std::span<const int32_t> ids) {
    return client::SessionAppend{.model = model,
                                 .session = "refused",
                                 .open = true,
                                 .request_id = "a",
                                 .token_ids = ids,
                                 .readout = Readout::kLogits};
  };
  EXPECT_THAT(server().client().Append(std::vector{opening(kLanguageModel, kTooHigh),
                                                   opening(kLanguageModel, kNegative),
                                                   opening("kda-fp32", {})}),
              ElementsAre(IsRefused(Reason::kBadValue, "0 to 100"), IsRefused(Reason::kBadValue),
                          IsRefused(Reason::kBadRequest, "readout")));
}

TEST_P(Language, ACheckpointNeedsNoConfigAndReportsTokenLatencies) {
  const TestServer alone({{"--checkpoint", SmallCheckpoint().folder / ""},
                          {"--device", GetParam() == Device::kCpu ? "cpu" : "cuda:0"}});
  EXPECT_THAT(alone.log(), HasSubstr("model mamba2: reading weights"));
  const Generated generated =
      alone.NewSession(kLanguageModel).Generate(prompt_, {.max_tokens = 10, .ignore_eos = true});
  EXPECT_EQ(generated.token_ids.size(), 10);
  EXPECT_EQ(alone.Metric("rondo_time_to_first_token_seconds_count"), 1);
  EXPECT_EQ(alone.Metric("rondo_time_between_tokens_seconds_count"), 9);
  EXPECT_GT(alone.Metric("rondo_time_between_tokens_seconds_sum"), 0);
  EXPECT_EQ(alone.Metric("rondo_tokens_total", {R"(phase="prefill")"}), 20);
  EXPECT_EQ(alone.Metric("rondo_tokens_total", {R"(phase="decode")"}), 10);
  EXPECT_EQ(alone.Metric("rondo_device_memory_used_bytes") > 0, GetParam() == Device::kCuda);
}

TEST(CheckpointFlags, NameTheModelAndChooseItsDtypeAndThreads) {
  const TemporaryFolder cache;
  const std::filesystem::path snapshot = cache / "models--org--tiny-llama/snapshots/0123abcd";
  std::filesystem::create_directories(snapshot.parent_path());
  std::filesystem::create_directory_symlink(SmallCheckpoint("llama").folder, snapshot);
  const client::ModelInfo plain =
      TestServer(Flags{{"--checkpoint", snapshot}}).Model("org/tiny-llama");
  EXPECT_EQ(plain.max_context_tokens, 4096);

  const TestServer named(
      {{"--checkpoint", snapshot}, {"--name", "chat"}, {"--dtype", "bf16"}, {"--threads", "3"}});
  EXPECT_EQ(named.Model("chat").state_bytes_per_token, plain.state_bytes_per_token / 2);
  EXPECT_THAT(named.client().ListModels().value().device, HasSubstr("3 threads"));

  const auto start = [](const Flags& flags) {
    return Process("rondo-server", ServerArguments(flags)).Wait();
  };
  EXPECT_THAT(start({{"--name", "chat"}}), FailsWith("--name", "--checkpoint"));
  EXPECT_THAT(start({{"--threads", "0"}}), FailsWith("--threads", "1024"));
  EXPECT_THAT(start({{"--checkpoint", snapshot}, {"--name", "caf\xe9"}}),
              FailsWith("--name", "UTF-8"));
  CheckpointModel longest = SmallCheckpoint("llama");
  longest.max_context_tokens = 4096;
  const Config small = {.checkpoints = {{"m", longest}}, .limits = {{"state_pool_bytes", 1 << 20}}};
  EXPECT_THAT(start({{"--config", WriteConfig(small, cache.path())}}),
              FailsWith("state_pool_bytes", "max_context_tokens"));
}

}  // namespace
}  // namespace rondo::test
