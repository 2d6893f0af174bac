// Every operation on a state that grows, against real servers.
#include "tests/state/pages_test.h"

#include <csignal>
#include <filesystem>
#include <limits>
#include <string>
#include <thread>
#include <vector>

#include "client/snapshot.h"
#include "kernels/page.h"
#include "safetensors/header.h"
#include "server/store/snapshot.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using client::Reason;
using client::Tier;

using Pages = PagesTest;
RONDO_ON_EACH_DEVICE(Pages);

TEST_P(Pages, TheServerReportsItsContextLimitAndTokenCapacity) {
  Start(PagedConfig());
  const client::ModelInfo model = server_->Model(kAttentionOnly);
  EXPECT_EQ(model.max_context_tokens, kContext);
  // Keys and values, of two layers with two heads of 32 channels, in fp32.
  EXPECT_EQ(model.state_bytes_per_token, 2 * 2 * 2 * 32 * 4);
  EXPECT_THAT(model.token_capacity, testing::AllOf(testing::Gt(kContext), testing::Lt(8 << 10)));
  EXPECT_EQ(server_->Metric("rondo_token_capacity", {R"(model="llama")"}), model.token_capacity);
  EXPECT_THAT(server_->log(), testing::HasSubstr(std::to_string(model.token_capacity) + " tokens"));
}

TEST_P(Pages, ADraftAcrossAPageBoundaryHasTheSameBitsAsSingleDecodes) {
  Start(PagedConfig());
  const std::vector<int32_t> kept = Ids(6, 7);
  for (const std::string model : kPagedModels) {
    client::Session plain = Prefill(model, 62);
    client::Session drafting = Prefill(model, 62);
    const std::string expected = Scores(plain, kept, {.split = {1}});

    std::vector<int32_t> guess = {kept[0], 50, 51, 52};
    std::string scores = Scores(drafting, guess, {.draft = true}).substr(0, sizeof(float));
    guess.assign(kept.begin() + 1, kept.end());
    guess.push_back(53);
    scores += Scores(drafting, guess, {.draft = true, .rewind = 3}).substr(0, 5 * sizeof(float));
    ASSERT_THAT(drafting.Rewind(1), IsOk());
    EXPECT_TRUE(scores == expected) << model;
    EXPECT_TRUE(Scores(drafting, Ids(70)) == Scores(plain, Ids(70))) << model;
    EXPECT_TRUE(Exported(drafting) == Exported(plain)) << model;
  }
}

TEST_P(Pages, TheContextLimitEndsAGenerationAndRefusesTheRest) {
  Start(PagedConfig());
  for (const std::string model : {kHybrid, kAttentionOnly}) {
    client::Session session = Prefill(model, kContext - 70);
    const std::string before = Exported(session);
    EXPECT_THAT(session.AppendTokens(Ids(71)),
                IsRefused(Reason::kContextFull, "max_context_tokens"));
    EXPECT_THAT(session.AppendTokens(Ids(71), {.split = {40}}), IsRefused(Reason::kContextFull));
    EXPECT_THAT(session.Generate(Ids(70), {.max_tokens = 1}).status,
                IsRefused(Reason::kContextFull));
    EXPECT_TRUE(Exported(session) == before);

    const client::Generated generated =
        session.Generate(Ids(2), {.max_tokens = 500, .ignore_eos = true});
    EXPECT_THAT(generated.status, IsOk());
    EXPECT_EQ(generated.finish, client::Finish::kContextFull);
    EXPECT_EQ(generated.token_ids.size(), 68);
    EXPECT_EQ(session.position(), kContext);
    server_->Stop();
    server_->Restart();
    EXPECT_EQ(client().GetGeneration(model, session.id()).value().drawn.finish, generated.finish);
  }
  const client::Session session = Prefill(kHybrid, kContext - 3);
  const Exit exit =
      server_->Command({"generate", "--model", kHybrid, "--session", session.id(), "--ignore-eos"});
  EXPECT_THAT(exit, Succeeds());
  EXPECT_THAT(exit.err, testing::HasSubstr("max_context_tokens (1024)"));
}

TEST_P(Pages, AForkSharesSealedPagesAndNothingThatChanges) {
  Start(PagedConfig());
  for (const std::string model : kPagedModels) {
    client::Session parent = Prefill(model, 200);
    client::Session child = parent.Fork("child").value();
    EXPECT_EQ(server_->Metric("rondo_shared_pages"), 3);
    EXPECT_EQ(PagesIn("device"), 3 + 2);

    const std::string of_parent = Scores(parent, Ids(70, 1));
    ASSERT_THAT(parent.Close(), IsOk());
    client::Session other = Prefill(model, 200);  // It would reuse any page that was freed wrongly.
    EXPECT_TRUE(Scores(other, Ids(70, 2)) != of_parent);
    EXPECT_TRUE(Scores(child, Ids(70, 1)) == of_parent) << model;
    ASSERT_THAT(child.Close(), IsOk());
    ASSERT_THAT(other.Close(), IsOk());
    EXPECT_TRUE(Eventually([&] { return PagesIn("device") == 0; }));
  }
}

// A hybrid model's import must bring back both its slot and its pages.
TEST_P(Pages, EveryImportGivesTheSameBits) {
  Start(PagedConfig());
  for (const std::string model : kPagedModels) {
    for (const int64_t tokens : {0, 50, 64, 700}) {
      client::Session original = Prefill(model, tokens);
      const client::Snapshot snapshot = original.Export().value();
      const std::string expected = Scores(original, Ids(20));
      for (int repeat = 0; repeat < 5; ++repeat) {
        client::Session copy =
            client::Session::Import(client(), original.model(), "copy", snapshot).value();
        EXPECT_TRUE(Exported(copy) == snapshot.bytes) << model << " " << tokens;
        EXPECT_TRUE(Scores(copy, Ids(20)) == expected) << model << " " << tokens;
        ASSERT_THAT(copy.Close(), IsOk());
      }
      ASSERT_THAT(original.Close(), IsOk());
    }
  }
}

// Nothing may read the stale values of a reused page. No import takes a NaN, so this fills pages
// with the largest finite value, and then makes NaN from that.
TEST_P(Pages, WhatAFreedPageHeldReachesNoResultAndNoSnapshot) {
  Start(PagedConfig());
  const auto run = [&](const std::string& model) {
    std::string results;
    for (const int64_t tokens : {1, 17}) {
      client::Session session = server_->NewSession(model);
      results += Scores(session, Ids(tokens));
      results += Exported(session);
      EXPECT_THAT(session.Close(), IsOk());
    }
    return results;
  };
  for (const std::string model : {kHybrid, kAttentionOnly}) {
    const std::string fresh = run(model);
    const client::ModelInfo info = server_->Model(model);
    SnapshotLayout layout{.fingerprint = info.fingerprint};
    for (const client::TensorInfo& tensor : info.state) {
      layout.tensors.push_back({tensor.name, tensor.shape});
    }
    // One head as wide as all of them, which makes no difference to a full page.
    layout.pages.layers = {
        {.key_heads = 1, .head_dim = static_cast<int>(info.state_bytes_per_token / 8)}};
    std::string state(layout.Places().data_bytes, '\0');
    std::vector<float> page(layout.pages.elements(), std::numeric_limits<float>::max());
    SnapshotEncoder encoder(layout, {kPageTokens}, std::as_bytes(std::span(state)));
    encoder.AddPage(reinterpret_cast<std::byte*>(page.data()));
    state.append(reinterpret_cast<const char*>(page.data()), layout.pages.bytes());
    const client::Snapshot huge = {.bytes = encoder.header() + state + encoder.Trailer()};

    client::Session poisoned = client::Session::Import(client(), info, "poisoned", huge).value();
    const client::Progress prefill = poisoned.AppendTokens(Ids(int64_t{3} * kPageTokens));
    if (model == kAttentionOnly) {
      EXPECT_THAT(prefill, IsRefused(Reason::kNotFinite));
      ASSERT_THAT(poisoned.AppendTokens(Ids(1)), IsOk());
      EXPECT_THAT(poisoned.Export(), IsRefused(Reason::kNotFinite));
    }
    ASSERT_THAT(poisoned.Close(), IsOk());
    EXPECT_TRUE(run(model) == fresh) << model;
  }
}

TEST_P(Pages, EachForkCountsItsSharedPagesAgainstTheFoldersBudget) {
  Start(PagedConfig());
  const int64_t page_bytes = PageBytes(kAttentionOnly);
  Start(PagedConfig({{"disk_tier_bytes", 12 * page_bytes}}));
  client::Session parent = Prefill(kAttentionOnly, int64_t{4} * kPageTokens);
  const client::Session child = parent.Fork("first").value();
  const auto refused = IsRefused(Reason::kPoolFull, "disk_tier_bytes");
  EXPECT_THAT(parent.Fork("second"), refused);
  EXPECT_THAT(parent.AppendTokens(Ids(int64_t{4} * kPageTokens)), refused);
  ASSERT_THAT(child.Close(), IsOk());
  EXPECT_THAT(parent.AppendTokens(Ids(int64_t{4} * kPageTokens)), IsOk());
}

TEST_P(Pages, GrowingSessionsLiveAcrossAllTiersAndRestartsWithTheSameBits) {
  Start(PagedConfig({{"state_pool_bytes", 3 << 20}, {"host_tier_bytes", 1 << 20}}));
  std::vector<std::vector<Follower>> groups;
  for (const char* model : kPagedModels) {
    const Script* scripts[] = {NewScript(model, 12), NewScript(model, 12)};
    std::vector<Follower>& group = groups.emplace_back();
    for (int index = 0; index < 12; ++index) group.push_back({scripts[index % 2]});
  }
  for (int step = 0; step < 12; ++step) {
    std::vector<std::jthread> clients;
    clients.reserve(groups.size());
    for (std::vector<Follower>& group : groups) {
      clients.emplace_back([&] { EXPECT_THAT(AdvanceTogether(client(), group), IsOk()); });
    }
    clients.clear();
    if (step != 2) continue;
    server_->Stop();  // With every draft open, across the end of a page.
    server_->Restart();
  }
  for (const char* tier : {"device", "host", "disk"}) EXPECT_GT(PagesIn(tier), 0) << tier;
  for (const std::vector<Follower>& group : groups) {
    for (const Follower& follower : group) {
      EXPECT_THAT(follower.CheckState(client()), IsOk());
      EXPECT_THAT(follower.Close(client()), IsOk());
    }
  }
  EXPECT_TRUE(Eventually([&] { return server_->Metric("rondo_tier_pages") == 0; }));
  EXPECT_TRUE(std::filesystem::is_empty(state_dir_ / "pages"));
}

TEST_P(Pages, ASaveWritesOnlyWhatIsNew) {
  Start(PagedConfig({{"save_interval_seconds", 0}}));
  client::Session session = Prefill(kAttentionOnly, 900);
  const int64_t page_bytes = PageBytes(kAttentionOnly);
  const auto pages_written_by_save = [&] {
    const double before = server_->Metric("rondo_saved_bytes_total");
    EXPECT_THAT(session.Save(), IsOk());
    return static_cast<int64_t>(server_->Metric("rondo_saved_bytes_total") - before) / page_bytes;
  };
  EXPECT_EQ(pages_written_by_save(), PagesFor(900));
  ASSERT_THAT(session.AppendTokens(Ids(1)), IsOk());
  EXPECT_EQ(pages_written_by_save(), 1);

  server_->Stop();
  server_->Restart();
  session = client::Session::Resume(client(), session.model(), session.id()).value();
  ASSERT_THAT(session.AppendTokens(Ids(64)), IsOk());
  EXPECT_EQ(pages_written_by_save(), 2);

  // If the page file has gone, a save must write those pages again before it succeeds.
  std::filesystem::remove(std::filesystem::directory_iterator(state_dir_ / "pages")->path());
  ASSERT_THAT(session.AppendTokens(Ids(1)), IsOk());
  EXPECT_TRUE(Eventually([&] { return session.Save().ok(); }));
  const std::string saved = Exported(session);
  server_->End(SIGKILL);
  server_->Restart();
  EXPECT_TRUE(client().ExportSession(kAttentionOnly, session.id()).value().bytes == saved);
}

TEST_P(Pages, ADamagedPageLosesOnlyItsOwnSession) {
  Start(PagedConfig());
  client::Session victim = Prefill(kHybrid, 200);
  ASSERT_THAT(victim.Save(), IsOk());
  const auto file = std::filesystem::directory_iterator(state_dir_ / "pages")->path();
  const std::string healthy = Exported(victim.Fork("healthy").value());
  server_->Stop();
  std::string bytes = ReadFile(file);
  bytes[1000] ^= 1;
  WriteFile(file, bytes);

  server_->Restart();
  EXPECT_THAT(client().ExportSession(kHybrid, victim.id()), IsRefused(Reason::kSessionLost));
  EXPECT_TRUE(client().ExportSession(kHybrid, "healthy").value().bytes == healthy);
  EXPECT_THAT(client().CloseSession(kHybrid, victim.id(), 0), IsOk());
  EXPECT_FALSE(exists(file));
}

TEST_P(Pages, GrowthBeyondEveryTierIsRefusedAndChangesNothing) {
  server_.emplace(PagedConfig({{"state_pool_bytes", 2 << 20}}), GetParam());
  client::Session first = Prefill(kAttentionOnly, kContext);
  client::Session second = Prefill(kAttentionOnly, 100);
  const std::string before = Exported(second);
  const auto rest = Ids(kContext - 100);
  const std::vector<client::Step> in_one_message = {{.session = &second, .token_ids = rest}};
  EXPECT_THAT(client::AppendAll(client(), in_one_message).at(0),
              IsRefused(Reason::kPoolFull, "_bytes"));
  EXPECT_TRUE(Exported(second) == before);
  ASSERT_THAT(first.Close(), IsOk());
  EXPECT_THAT(second.AppendTokens(rest), IsOk());
}

TEST_P(Pages, ASessionThatNoLongerFitsIsRefusedAndKept) {
  Start(PagedConfig());
  const client::Session session = Prefill(kAttentionOnly, 1000);
  const std::string before = Exported(session);
  Config smaller = PagedConfig({{"state_pool_bytes", 1 << 20}});
  for (auto& [name, model] : smaller.checkpoints) model.max_context_tokens.reset();
  Start(smaller);
  client::Session resumed =
      client::Session::Resume(client(), session.model(), session.id()).value();
  EXPECT_THAT(resumed.AppendTokens(Ids(1)), IsRefused(Reason::kContextFull));
  const absl::StatusOr<client::Snapshot> exported = resumed.Export();
  EXPECT_THAT(exported, testing::AnyOf(IsOk(), IsRefused(Reason::kPoolFull),
                                       IsRefused(Reason::kContextFull)));
  EXPECT_TRUE(!exported.ok() || exported->bytes == before);
  EXPECT_THAT(resumed.Fork("child"),
              testing::AnyOf(IsRefused(Reason::kPoolFull), IsRefused(Reason::kContextFull)));
  Start(PagedConfig());
  EXPECT_TRUE(client().ExportSession(kAttentionOnly, session.id()).value().bytes == before);
}

TEST_P(Pages, AQuotaCountsPages) {
  // Five pages of 64 KiB, and a few of this model's tiny slots.
  WriteFile(root_ / "identities", R"({"identities": [
      {"name": "ada", "tokens": ["0123456789abcdef"], "max_state_bytes": 330000}]})");
  server_.emplace(PagedConfig(), GetParam(), Flags{{"--identities", root_ / "identities"}});
  const client::Client ada =
      client::Client::Create(server_->address(), {.token = "0123456789abcdef"}).value();
  const client::ModelInfo model = FindModel(ada.ListModels().value(), kAttentionOnly).value();
  client::Session session(ada, model, "a");
  ASSERT_THAT(session.AppendTokens(Ids(int64_t{3} * kPageTokens)), IsOk());
  const client::Snapshot snapshot = session.Export().value();
  const auto over_quota = IsRefused(Reason::kQuotaExceeded, "max_state_bytes");
  EXPECT_THAT(session.AppendTokens(Ids(2 * kPageTokens + 1)), over_quota);
  EXPECT_THAT(session.Fork("b"), over_quota);
  EXPECT_THAT(ada.ImportSession(model.name, "b", snapshot), over_quota);
  EXPECT_TRUE(Exported(session) == snapshot.bytes);

  const client::Generated generated = session.Generate({}, {.max_tokens = 500, .ignore_eos = true});
  EXPECT_THAT(generated.status, over_quota);
  EXPECT_EQ(generated.token_ids.size(), 2 * kPageTokens);
  ASSERT_THAT(session.Close(), IsOk());
  EXPECT_THAT(ada.ImportSession(model.name, "b", snapshot), IsOk());
}

}  // namespace
}  // namespace rondo::test
