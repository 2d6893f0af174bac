// Echo-DSRN's attention has a sliding window in every layer, so its states stop growing.

#include <csignal>
#include <filesystem>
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

  void SetUp() override {
    PagesTest::SetUp();
    if (IsSkipped()) return;
    ASSERT_THAT(RandomCheckpoint({.model_type = kEcho, .attention_heads = 2, .window = 128})
                    .Write(root_ / kEcho),
                IsOk());
    Start({.checkpoints = {{kEcho, {.folder = root_ / kEcho}}},
           .limits = {{"state_pool_bytes", 2 << 20}, {"prefill_slots", 2}}});
  }
};
RONDO_ON_EACH_DEVICE(SlidingWindow);

TEST_P(SlidingWindow, DroppingPagesChangesNoBit) {
  const std::vector<int32_t> ids = Ids(int64_t{12} * kPageTokens);
  client::Session whole = server_->NewSession(kEcho);  // One append drops nothing until it ends.
  client::Session in_pages = server_->NewSession(kEcho);
  EXPECT_TRUE(Scores(in_pages, ids, {.split = {kPageTokens}}) == Scores(whole, ids));
  EXPECT_TRUE(Exported(in_pages) == Exported(whole));
  EXPECT_EQ(PagesIn("device"), 2 + 2);
}

TEST_P(SlidingWindow, ASessionKeepsItsSizeFarBeyondWhatThePoolCouldHold) {
  const client::ModelInfo model = server_->Model(kEcho);
  const int64_t tokens = 2 * model.token_capacity / kPageTokens * kPageTokens;
  client::Session session = Prefill(kEcho, 200);
  const size_t bytes = Exported(session).size();
  ASSERT_THAT(session.AppendTokens(Ids(tokens)), IsOk());
  ASSERT_THAT(session.Generate(Ids(1), {.max_tokens = 127, .ignore_eos = true}).status, IsOk());
  EXPECT_EQ(PagesIn("device"), 3);
  EXPECT_NEAR(Exported(session).size(), bytes, 16) << "only the position is longer";

  EXPECT_THAT(client::Generate(client(), model, Ids(tokens), {.max_tokens = 1}).status,
              IsRefused(client::Reason::kTooLarge, "state_pool_bytes"));
}

TEST_P(SlidingWindow, ADraftAcrossAPagesEndSurvivesAForkAnExportAndACrash) {
  const std::vector<int32_t> draft = Ids(4, 7);
  client::Session plain = Prefill(kEcho, int64_t{6} * kPageTokens - 2);
  client::Session drafting = plain.Fork("drafting").value();
  client::Session first_only = plain.Fork("first-only").value();
  Scores(plain, draft, {.split = {1}});
  Scores(first_only, std::span(draft).first(1));
  Scores(drafting, draft, {.draft = true});

  const client::Snapshot snapshot = drafting.Export().value();
  EXPECT_TRUE(snapshot.bytes == Exported(plain));
  client::Session child = drafting.Fork("child").value();
  client::Session copy = client::Session::Import(client(), plain.model(), "copy", snapshot).value();
  const std::string expected = Scores(plain, Ids(70));
  EXPECT_TRUE(Scores(child, Ids(70)) == expected);
  EXPECT_TRUE(Scores(copy, Ids(70)) == expected);

  const std::string after_rewind = Scores(first_only, Ids(70));
  ASSERT_THAT(drafting.Save(), IsOk());
  server_->End(SIGKILL);
  server_->Restart();
  drafting = client::Session::Resume(client(), plain.model(), "drafting").value();
  EXPECT_TRUE(Scores(drafting, Ids(70), {.rewind = 3}) == after_rewind);
  EXPECT_TRUE(std::filesystem::is_empty(state_dir_ / "pages"));
}

}  // namespace
}  // namespace rondo::test
