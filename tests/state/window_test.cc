// Layers with a sliding window add nothing to a session as it goes on. Echo-DSRN has only such
// layers, and this Qwen3 has two of them after one with full attention.

#include <csignal>
#include <span>
#include <string>
#include <vector>

#include "tests/model/random_checkpoint.h"
#include "tests/state/pages_test.h"

namespace rondo::test {
namespace {

class SlidingWindow : public PagesTest {
 protected:
  static constexpr char kEcho[] = "echo";
  static constexpr char kMixed[] = "qwen3";
  // The keys and values of a token in one of its layers.
  static constexpr int64_t kLayerBytes = int64_t{2} * 2 * 32 * sizeof(float);

  void SetUp() override {
    PagesTest::SetUp();
    if (IsSkipped()) return;
    for (const CheckpointSpec& spec :
         {CheckpointSpec{.model_type = kEcho, .attention_heads = 2, .window = 128},
          CheckpointSpec{.model_type = kMixed, .layers = 3, .window = 100}}) {
      ASSERT_THAT(RandomCheckpoint(spec).Write(root_ / spec.model_type), IsOk());
    }
  }

  void Serve(const std::string& model, Limits limits = {}) {
    limits.insert({{"state_pool_bytes", 4 << 20}, {"prefill_slots", 1}});
    Start({.checkpoints = {{model, {.folder = root_ / model}}}, .limits = limits});
  }
};
RONDO_ON_EACH_DEVICE(SlidingWindow);

TEST_P(SlidingWindow, ASessionGrowsOnlyByItsLayersOfFullAttention) {
  for (const auto& [model, token_bytes] : {std::pair{kEcho, int64_t{0}}, {kMixed, kLayerBytes}}) {
    SCOPED_TRACE(model);
    Serve(model);
    EXPECT_EQ(server_->Model(model).state_bytes_per_token, token_bytes);
    EXPECT_THAT(server_->log(), testing::HasSubstr("up to a max_context_tokens of"));
    const auto on_device = [&] {
      return server_->Metric("rondo_tier_used_bytes", {"tier=\"device\""});
    };
    client::Session session = Prefill(model, int64_t{2} * kPageTokens);
    const double device_bytes = on_device();
    const int64_t snapshot_bytes = std::ssize(Exported(session));

    constexpr int64_t kMore = int64_t{50} * kPageTokens;
    ASSERT_THAT(session.AppendTokens(Ids(kMore - 300)), IsOk());
    ASSERT_THAT(session.Generate(Ids(1), {.max_tokens = 299, .ignore_eos = true}).status, IsOk());
    EXPECT_EQ(on_device(), device_bytes + kMore * token_bytes);
    EXPECT_NEAR(Exported(session).size(), snapshot_bytes + kMore * token_bytes, 32)
        << "its header has longer numbers";
    EXPECT_THAT(session.AppendTokens(Ids(1000)), IsRefused(client::Reason::kContextFull));
  }
}

TEST_P(SlidingWindow, ADraftAcrossAPageBoundarySurvivesAForkAnExportAndACrash) {
  for (const std::string model : {kEcho, kMixed}) {
    SCOPED_TRACE(model);
    Serve(model);
    const std::vector<int32_t> draft = Ids(4, 7);
    client::Session plain = Prefill(model, int64_t{6} * kPageTokens - 2);
    client::Session drafting = plain.Fork("drafting").value();
    client::Session first_only = plain.Fork("first-only").value();
    Scores(plain, draft, {.split = {1}});
    Scores(first_only, std::span(draft).first(1));
    Scores(drafting, draft, {.draft = true});

    const client::Snapshot snapshot = drafting.Export().value();
    EXPECT_TRUE(snapshot.bytes == Exported(plain));
    client::Session child = drafting.Fork("child").value();
    client::Session copy =
        client::Session::Import(client(), plain.model(), "copy", snapshot).value();
    const std::string expected = Scores(plain, Ids(70));
    EXPECT_TRUE(Scores(child, Ids(70)) == expected);
    EXPECT_TRUE(Scores(copy, Ids(70)) == expected);

    const std::string after_rewind = Scores(first_only, Ids(70));
    ASSERT_THAT(drafting.Save(), IsOk());
    server_->End(SIGKILL);
    server_->Restart();
    drafting = client::Session::Resume(client(), plain.model(), "drafting").value();
    EXPECT_TRUE(Scores(drafting, Ids(70), {.rewind = 3}) == after_rewind);
  }
}

TEST_P(SlidingWindow, TheHostTierAndTheDiskChangeNoBit) {
  for (const std::string model : {kEcho, kMixed}) {
    SCOPED_TRACE(model);
    Serve(model, {{"host_tier_bytes", 2 << 20}, {"disk_tier_bytes", 64 << 20}});
    const auto start = [&](int index) { return Prefill(model, 270 + 7 * index); };
    // More than the device and the host tier hold together, so some must have reached the disk.
    constexpr int kSessions = 32;
    std::vector<client::Session> sessions;
    sessions.reserve(kSessions);
    for (int i = 0; i < kSessions; ++i) sessions.push_back(start(i));
    for (const char* tier : {"tier=\"host\"", "tier=\"disk\""}) {
      EXPECT_GT(server_->Metric("rondo_tier_used_bytes", {tier}), 0) << tier;
    }
    for (int i = kSessions - 1; i >= 0; --i) {
      client::Session unmoved = start(i);
      EXPECT_TRUE(Scores(unmoved, Ids(3)) == Scores(sessions[i], Ids(3))) << i;
    }
  }
}

// The cached prefix ends in the middle of a prefill slice, so far from the slice's end that its
// last keys and values have by then been overwritten in the window's ring.
TEST_P(SlidingWindow, AHitInThePrefixCacheHasTheBitsOfAMiss) {
  for (const std::string model : {kEcho, kMixed}) {
    SCOPED_TRACE(model);
    Serve(model, {{"state_pool_bytes", 16 << 20}});
    const auto prompt = [](int32_t ending) {
      std::vector<int32_t> ids = Ids(int64_t{5} * kPageTokens);
      for (const int32_t id : Ids(400, ending)) ids.push_back(id);
      return ids;
    };
    // The second prompt shows the cache where the prompts diverge, and it adds an entry there.
    for (const int32_t ending : {1, 2}) {
      ASSERT_THAT(server_->NewSession(model).AppendTokens(prompt(ending)), IsOk());
    }
    client::Session hit = server_->NewSession(model);
    ASSERT_THAT(hit.AppendTokens(prompt(5), {.readout = client::Readout::kNone}), IsOk());
    client::Session miss = server_->NewSession(model);
    Scores(miss, prompt(5));
    EXPECT_EQ(server_->Metric("rondo_prefix_cache_hit_tokens_total"), 5 * kPageTokens);
    EXPECT_TRUE(Exported(hit) == Exported(miss));
  }
}

}  // namespace
}  // namespace rondo::test
