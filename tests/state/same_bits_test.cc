// A language model's replies under load, from the prefix cache and with speculation, against those
// of a server that has none of these.
#include <algorithm>
#include <functional>
#include <future>
#include <iterator>
#include <map>
#include <ostream>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "tests/model/random_checkpoint.h"
#include "tests/state/state_test.h"

namespace rondo::test {
namespace {

using TokenIds = std::vector<int32_t>;

struct Reply {
  bool operator==(const Reply&) const = default;

  friend void PrintTo(const Reply& reply, std::ostream* out) {
    *out << testing::PrintToString(std::tie(reply.ids, reply.log_probabilities));
  }

  TokenIds ids;
  std::vector<float> log_probabilities;
};

class SameBits : public DeviceTest {
 protected:
  static constexpr char kModel[] = "m";
  // So few that phrases recur, and speculative tokens are sometimes accepted.
  static constexpr int kVocabulary = 6;

  // The sizes are those of the GPU's tuned kernels.
  void WriteCheckpoint(const std::string& model_type, bool mtp = false) {
    folder_ = root_ / model_type;
    const CheckpointSpec spec{.model_type = model_type,
                              .dtype = DType::kBf16,
                              .hidden_size = 128,
                              .vocabulary_size = kVocabulary,
                              .key_heads = 1,
                              .value_heads = 2,
                              .key_dim = 128,
                              .value_dim = model_type == "qwen3_5_text" ? 128 : 64,
                              .mlp_size = 128,
                              .attention_heads = 2,
                              .attention_key_heads = 1,
                              .attention_dim = 64,
                              .max_context_tokens = 1024,
                              .mtp = mtp};
    ASSERT_EQ(RandomCheckpoint(spec).Write(folder_), absl::OkStatus());
  }

  TestServer Plain(std::map<std::string, double> limits = {}) const {
    const CheckpointModel model{.folder = folder_, .prefix_cache = false, .speculation = false};
    return TestServer({.checkpoints = {{kModel, model}}, .limits = std::move(limits)}, GetParam());
  }

  TestServer WithDefaults(std::map<std::string, double> limits) const {
    return TestServer({.checkpoints = {{kModel, {.folder = folder_}}}, .limits = std::move(limits)},
                      GetParam());
  }

  TestServer WithStateFolder() const {
    return TestServer({.checkpoints = {{kModel, {.folder = folder_}}}}, GetParam(),
                      Flags{{"--state-dir", root_ / "state"}});
  }

  TokenIds Text(size_t length) {
    TokenIds ids(length);
    for (int32_t& id : ids) id = static_cast<int32_t>(random_() % kVocabulary);
    return ids;
  }

  // A generation with no session.
  Reply Call(const TestServer& server, const TokenIds& prompt, int64_t tokens) const {
    Reply reply;
    const client::SessionGenerate request{
        .model = kModel, .prompt = prompt, .max_tokens = tokens, .sampling = sampling_};
    const auto take = [&](const client::Drawn& drawn) {
      std::ranges::copy(drawn.token_ids, std::back_inserter(reply.ids));
      std::ranges::copy(drawn.log_probabilities, std::back_inserter(reply.log_probabilities));
      return true;
    };
    EXPECT_THAT(server.client().Generate(request, take), IsOk());
    return reply;
  }

  Reply Turn(client::Session& session, const TokenIds& prompt, int64_t tokens) const {
    const client::Generated generated =
        session.Generate(prompt, {.max_tokens = tokens, .sampling = sampling_});
    EXPECT_THAT(generated.status, IsOk());
    return {generated.token_ids, generated.log_probabilities};
  }

  static void ExpectCacheHitsAndSpeculation(const TestServer& server) {
    EXPECT_GT(server.Metric("rondo_prefix_cache_hit_tokens_total"), 0);
    const double accepted = server.Metric("rondo_speculative_accepted_tokens_total");
    EXPECT_GT(accepted, 0);
    EXPECT_GT(server.Metric("rondo_speculative_tokens_total"), accepted);
  }

  std::mt19937 random_{1};
  client::Sampling sampling_{.temperature = 0.4, .seed = 5};

 private:
  const TemporaryFolder root_;
  std::filesystem::path folder_;
};
RONDO_ON_EACH_DEVICE(SameBits);

// Each prompt carries on from some point of an earlier conversation, its reply included.
TEST_P(SameBits, RandomTreesOfConversationsHaveTheRepliesOfAServerWithNoCache) {
  for (const char* model_type : {"qwen3_5_text", "granitemoehybrid", "mamba2", "llama"}) {
    SCOPED_TRACE(model_type);
    WriteCheckpoint(model_type);
    const TestServer plain = Plain();
    const bool has_large_slots = model_type != std::string("llama");
    const TestServer cached = WithDefaults({{"state_pool_bytes", has_large_slots ? 3e6 : 1.2e6},
                                            {"prefill_slots", 2},
                                            {"prefix_cache_host_bytes", 1e6}});
    std::vector<TokenIds> conversations = {Text(100)};
    for (int round = 0; round < 8; ++round) {
      std::vector<TokenIds> prompts(4);
      std::vector<std::future<Reply>> replies;
      for (TokenIds& prompt : prompts) {
        prompt = conversations[random_() % conversations.size()];
        if (prompt.size() > 300 || random_() % 3 == 0) prompt.resize(random_() % prompt.size());
        std::ranges::copy(Text(1 + random_() % 130), std::back_inserter(prompt));
        replies.push_back(
            std::async(std::launch::async, [&, prompt] { return Call(cached, prompt, 16); }));
      }
      for (size_t index = 0; index < prompts.size(); ++index) {
        const Reply reply = replies[index].get();
        ASSERT_EQ(reply, Call(plain, prompts[index], 16));
        std::ranges::copy(reply.ids,
                          std::back_inserter(conversations.emplace_back(prompts[index])));
      }
    }
    ExpectCacheHitsAndSpeculation(cached);
    EXPECT_GT(cached.Metric("rondo_prefix_cache_bytes", {"tier=\"host\""}), 0)
        << "none was evicted";
    EXPECT_TRUE(Eventually([&] { return cached.Metric("rondo_tier_used_bytes") == 0; }))
        << "a call has left something behind";
  }
}

// Only a GPU runs ahead, and only with a lane to spare. The replies end at different steps.
TEST_P(SameBits, StepsThatRunAheadHaveTheRepliesOfAServerWithOneLane) {
  WriteCheckpoint("qwen3_5_text");
  sampling_.frequency_penalty = 0.2;
  const TestServer one_lane = Plain({{"lanes", 1}});
  const TestServer server = Plain();
  std::vector<TokenIds> prompts(6);
  std::vector<std::future<Reply>> replies;
  const auto converse = [this](const TestServer& with, const TokenIds& prompt) {
    const int64_t tokens = 100 + std::ssize(prompt);
    if (prompt.size() % 2 == 0) return Call(with, prompt, tokens);
    client::Session session = with.NewSession(kModel);
    Turn(session, prompt, tokens);
    return Turn(session, prompt, tokens);
  };
  for (size_t index = 0; index < prompts.size(); ++index) {
    prompts[index] = Text(10 + 7 * index);
    replies.push_back(std::async(std::launch::async, converse, std::cref(server), prompts[index]));
  }
  for (size_t index = 0; index < prompts.size(); ++index) {
    EXPECT_EQ(replies[index].get(), converse(one_lane, prompts[index]));
  }
  EXPECT_EQ(one_lane.Metric("rondo_batches_ahead_total"), 0);
  EXPECT_EQ(server.Metric("rondo_batches_ahead_total") > 0, GetParam() == Device::kCuda);
}

// A model with a head takes no guess from lookup, so every guess here is the head's.
TEST_P(SameBits, AnMtpHeadGuessesAfterAHitAForkAnImportAndARestart) {
  WriteCheckpoint("qwen3_5_text", /*mtp=*/true);
  sampling_.presence_penalty = 0.5;
  const TokenIds prompt = Text(200);
  const TestServer plain = Plain();
  client::Session alone = plain.NewSession(kModel);
  const Reply first_reply = Turn(alone, prompt, 40);
  const Reply second_reply = Turn(alone, {}, 40);

  TestServer server = WithStateFolder();
  const auto expect_guessed = [&](client::Session& session, const TokenIds& ids,
                                  const Reply& expected) {
    const double guessed = server.Metric("rondo_speculative_tokens_total");
    EXPECT_EQ(Turn(session, ids, 40), expected) << session.id();
    EXPECT_GT(server.Metric("rondo_speculative_tokens_total"), guessed) << session.id();
  };
  Call(server, prompt, 1);
  client::Session session = server.NewSession(kModel);
  expect_guessed(session, prompt, first_reply);
  EXPECT_GT(server.Metric("rondo_prefix_cache_hit_tokens_total"), 0);

  client::Session child = session.Fork("child").value();
  expect_guessed(child, {}, second_reply);
  client::Session imported =
      client::Session::Import(server.client(), session.model(), "import", session.Export().value())
          .value();
  expect_guessed(imported, {}, second_reply);
  server.Stop();
  server.Restart();
  expect_guessed(session, {}, second_reply);
}

TEST_P(SameBits, AConversationIsTheSameAloneAndAmong127Others) {
  WriteCheckpoint("qwen3_5_text");
  const TokenIds first = Text(333);
  const TokenIds second = Text(150);
  const TestServer plain = Plain();
  client::Session alone = plain.NewSession(kModel);
  const Reply first_reply = Turn(alone, first, 60);
  const Reply second_reply = Turn(alone, second, 60);

  // Another slice length, and a pool that holds 127 other sessions but not twice as many.
  const TestServer busy = WithDefaults(
      {{"state_pool_bytes", 48e6}, {"host_tier_bytes", 96e6}, {"prefill_slice_tokens", 64}});
  const auto among_others = [&](auto work) {
    std::vector<std::future<void>> others(127);
    for (std::future<void>& other : others) {
      other = std::async(std::launch::async, [this, &busy, prompt = Text(1 + random_() % 20)] {
        client::Session session = busy.NewSession(kModel);
        Turn(session, prompt, 20);
      });
    }
    return work();
  };
  Call(busy, TokenIds(first.begin(), first.begin() + 200), 1);
  client::Session session = busy.NewSession(kModel);
  EXPECT_EQ(among_others([&] { return Turn(session, first, 60); }), first_reply);
  for (int group = 0; group < 2; ++group) among_others([] {});
  ASSERT_EQ(busy.client().GetSession(kModel, session.id()).value().tier, client::Tier::kHost);
  EXPECT_EQ(among_others([&] { return Turn(session, second, 60); }), second_reply);
  ExpectCacheHitsAndSpeculation(busy);
}

}  // namespace
}  // namespace rondo::test
