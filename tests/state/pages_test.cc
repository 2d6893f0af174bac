// Every operation on a state that grows, against real servers.
#include <csignal>
#include <cstring>
#include <filesystem>
#include <limits>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "client/snapshot.h"
#include "grpcpp/create_channel.h"
#include "kernels/page.h"
#include "rondo/v1/rondo.grpc.pb.h"
#include "safetensors/header.h"
#include "server/store/snapshot.h"
#include "tests/state/state_test.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using client::Reason;
using client::Tier;

std::unique_ptr<v1::RondoService::Stub> StubOf(const TestServer& server) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return v1::RondoService::NewStub(
      grpc::CreateCustomChannel(server.address(), grpc::InsecureChannelCredentials(), arguments));
}

class Pages : public StateTest {
 protected:
  static constexpr char kAttentionOnly[] = "llama";
  static constexpr const char* kPagedModels[] = {kHybrid, "granitemoehybrid", kAttentionOnly};
  static constexpr int64_t kContext = 1024;

  // So little transfer memory that exports and imports go a page or two at a time.
  static Config PagedConfig(Limits limits = {}) {
    limits.insert(
        {{"state_pool_bytes", 8 << 20}, {"prefill_slots", 1}, {"transfer_bytes", 300'000}});
    Config config{.limits = limits};
    for (const char* model : kPagedModels) {
      (config.checkpoints[model] = SmallCheckpoint(model)).max_context_tokens = kContext;
    }
    return config;
  }

  static std::vector<int32_t> Ids(int64_t count, int32_t first = 3) {
    std::vector<int32_t> ids(count);
    for (int64_t index = 0; index < count; ++index) ids[index] = (first + index * index) % 101;
    return ids;
  }

  client::Session Prefill(const std::string& model, int64_t tokens) const {
    client::Session session = server_->NewSession(model);
    EXPECT_THAT(session.AppendTokens(Ids(tokens)), IsOk());
    return session;
  }

  static std::string Scores(client::Session& session, std::span<const int32_t> ids,
                            client::AppendOptions options = {}) {
    options.readout = client::Readout::kLogProbabilities;
    const client::Progress progress = session.AppendTokens(ids, options);
    EXPECT_THAT(progress, IsOk());
    return progress.outputs.at(0).data;
  }

  static std::string Exported(const client::Session& session) {
    return session.Export().value().bytes;
  }

  int64_t PageBytes(const std::string& model) const {
    return server_->Model(model).state_bytes_per_token * kPageTokens;
  }

  double PagesIn(const std::string& tier) const {
    return server_->Metric("rondo_tier_pages", {"tier=\"" + tier + "\""});
  }

  // An import that a test feeds by hand, and may leave unfinished.
  class Upload {
   public:
    Upload(const TestServer& server, const std::string& request_id, std::string_view bytes)
        : stub_(StubOf(server)) {
      writer_ = stub_->ImportSession(&context_, &response_);
      v1::ImportSessionRequest message;
      message.mutable_header()->set_model(kHybrid);
      message.mutable_header()->set_session("copy");
      message.mutable_header()->set_request_id(request_id);
      writer_->Write(message);
      Send(bytes);
    }

    void Send(std::string_view bytes) {
      v1::ImportSessionRequest message;
      message.set_data(bytes);
      writer_->Write(message);
    }

    void Cancel() { context_.TryCancel(); }
    grpc::Status AwaitEnd() { return writer_->Finish(); }
    grpc::Status Finish() {
      writer_->WritesDone();
      return AwaitEnd();
    }

   private:
    std::unique_ptr<v1::RondoService::Stub> stub_;
    grpc::ClientContext context_;
    v1::ImportSessionResponse response_;
    std::unique_ptr<grpc::ClientWriter<v1::ImportSessionRequest>> writer_;
  };
};
RONDO_ON_EACH_DEVICE(Pages);

TEST_P(Pages, TheServerSaysWhatFits) {
  Start(PagedConfig());
  const client::ModelInfo model = server_->Model(kAttentionOnly);
  EXPECT_EQ(model.max_context_tokens, kContext);
  // Keys and values, of two layers with two heads of 32 channels, in fp32.
  EXPECT_EQ(model.state_bytes_per_token, 2 * 2 * 2 * 32 * 4);
  EXPECT_THAT(model.token_capacity, testing::AllOf(testing::Gt(kContext), testing::Lt(8 << 10)));
  EXPECT_EQ(server_->Metric("rondo_token_capacity", {R"(model="llama")"}), model.token_capacity);
  EXPECT_THAT(server_->log(), testing::HasSubstr(std::to_string(model.token_capacity) + " tokens"));
}

TEST_P(Pages, ADraftAcrossAPagesEndHasTheBitsOfLoneSteps) {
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

// llama.cpp#18552 restored one of a hybrid's two memories.
TEST_P(Pages, EveryRestoreGivesTheSameBits) {
  Start(PagedConfig());
  for (const std::string model : kPagedModels) {
    for (const int64_t tokens : {0, 50, 64, 700}) {
      client::Session original = Prefill(model, tokens);
      const client::Snapshot snapshot = original.Export().value();
      const std::string expected = Scores(original, Ids(20));
      for (int restore = 0; restore < 5; ++restore) {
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

// vllm#35219 read the stale values of a reused page. No import takes a NaN, so this fills pages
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
    Scores(poisoned, Ids(int64_t{3} * kPageTokens));
    if (model == kAttentionOnly) {
      EXPECT_THAT(client().ImportSession(model, "nan", poisoned.Export().value()),
                  IsRefused(Reason::kBadValue, "'pages'"));
    }
    ASSERT_THAT(poisoned.Close(), IsOk());
    EXPECT_TRUE(run(model) == fresh) << model;
  }
}

TEST_P(Pages, AnImportThatFailsOrStallsLeavesNothing) {
  Start(PagedConfig({{"transfer_stall_seconds", 1}}));
  const client::Session original = Prefill(kHybrid, 700);
  const std::string good = Exported(original);
  ASSERT_THAT(original.Close(), IsOk());
  const auto nothing_is_left = [&] {
    return Eventually([&] {
      return PagesIn("device") == 0 && server_->Metric("rondo_transfer_used_bytes") == 0 &&
             client().ListSessions().value().empty();
    });
  };
  const std::string most = good.substr(0, good.size() - 1000);
  std::string flipped = good;
  flipped[good.size() / 2 / sizeof(float) * sizeof(float)] ^= 1;
  EXPECT_THAT(client().ImportSession(kHybrid, "copy", {.bytes = most}),
              IsRefused(Reason::kBadSnapshot, "truncated"));
  EXPECT_THAT(client().ImportSession(kHybrid, "copy", {.bytes = flipped}),
              IsRefused(Reason::kBadSnapshot, "checksum"));
  EXPECT_TRUE(nothing_is_left());

  Upload cancelled(*server_, "cancelled", most);
  EXPECT_TRUE(Eventually([&] { return PagesIn("device") > 0; }));
  cancelled.Cancel();
  EXPECT_TRUE(nothing_is_left());

  EXPECT_THAT(Upload(*server_, "stalled", most).AwaitEnd().error_message(),
              testing::HasSubstr("transfer_stall_seconds"));
  EXPECT_TRUE(nothing_is_left());

  Upload interrupted(*server_, "interrupted", most);
  EXPECT_TRUE(Eventually([&] { return PagesIn("device") > 0; }));
  server_->Stop();
  server_->Restart();
  EXPECT_TRUE(nothing_is_left());
  EXPECT_EQ(client().ImportSession(kHybrid, "copy", {.bytes = good}).value().position, 700);
}

TEST(Exports, OneThatNobodyReadsGivesItsMemoryBack) {
  // Its state is far more than the connection takes in unread.
  const OperatorSpec spec = MakeSpec(Family::kSimpleGla, DType::kBf16, 32, 32, 512, 512);
  const TestServer server({.models = {{"large", RandomOperator(spec, 1)}},
                           .limits = {{"state_pool_bytes", 128 << 20},
                                      {"prefill_slots", 1},
                                      {"transfer_stall_seconds", 0.5}}});
  client::Session session = server.NewSession("large");
  ASSERT_THAT(session.Append({}), IsOk());
  v1::ExportSessionRequest request;
  request.set_model("large");
  request.set_session(session.id());
  const auto stub = StubOf(server);
  grpc::ClientContext context;
  const auto reader = stub->ExportSession(&context, request);
  v1::ExportSessionResponse part;
  ASSERT_TRUE(reader->Read(&part));
  EXPECT_TRUE(Eventually([&] { return server.Metric("rondo_transfer_used_bytes") == 0; }));
  while (reader->Read(&part)) continue;
  EXPECT_EQ(reader->Finish().error_code(), grpc::CANCELLED);
}

TEST_P(Pages, ARetryOfAnImportTakesOverOrFindsItDone) {
  Start(PagedConfig());
  const std::string good = Exported(Prefill(kHybrid, 700));
  Upload original(*server_, "first", good.substr(0, good.size() / 2));
  ASSERT_TRUE(Eventually([&] { return PagesIn("device") > PagesFor(700); }));
  EXPECT_TRUE(Upload(*server_, "first", good).Finish().ok());
  original.Cancel();
  original.AwaitEnd();

  client::Session copy = client::Session::Resume(client(), server_->Model(kHybrid), "copy").value();
  EXPECT_TRUE(Exported(copy) == good);
  ASSERT_THAT(copy.AppendTokens(Ids(1)), IsOk());
  EXPECT_TRUE(Upload(*server_, "first", good).Finish().ok());
  EXPECT_EQ(Upload(*server_, "second", good).Finish().error_code(), grpc::ALREADY_EXISTS);
  EXPECT_EQ(client().GetSession(kHybrid, "copy").value().position, 701);
  EXPECT_EQ(PagesIn("device"), 2 * PagesFor(700));
}

TEST_P(Pages, AnotherDtypeOrAShorterContextGetsWhatItCanTake) {
  Start(PagedConfig());
  client::Session original = Prefill(kAttentionOnly, 300);
  client::Session saved = original.Fork("saved").value();
  const client::Snapshot snapshot = original.Export().value();
  const client::Snapshot too_long = Prefill(kAttentionOnly, 400).Export().value();
  const std::string expected = Scores(original, Ids(20));

  Config narrower = PagedConfig();
  narrower.checkpoints[kAttentionOnly].dtype = DType::kFp16;
  narrower.checkpoints[kAttentionOnly].max_context_tokens = 350;
  Start(narrower);
  EXPECT_THAT(client().ImportSession(kAttentionOnly, "long", too_long),
              IsRefused(Reason::kContextFull));
  const client::ModelInfo model = server_->Model(kAttentionOnly);
  client::Session copy = client::Session::Import(client(), model, "copy", snapshot).value();
  client::Session resumed = client::Session::Resume(client(), model, "saved").value();
  const std::string scores = Scores(copy, Ids(20));
  EXPECT_TRUE(Scores(resumed, Ids(20)) == scores);
  const auto floats = [](const std::string& bytes) {
    return Widen(DType::kFp32, std::as_bytes(std::span(bytes)));
  };
  EXPECT_THAT(floats(scores), testing::Pointwise(testing::DoubleNear(0.02), floats(expected)));

  Start(narrower);  // The stop has rewritten its pages in fp16.
  EXPECT_TRUE(client().ExportSession(kAttentionOnly, "saved").value().bytes ==
              client().ExportSession(kAttentionOnly, "copy").value().bytes);
}

TEST_P(Pages, GrowingSessionsLiveAcrossAllTiersAndRestartsWithTheSameBits) {
  Start(PagedConfig({{"state_pool_bytes", 3 << 20}, {"host_tier_bytes", 1 << 20}}));
  std::vector<std::vector<Follower>> groups;
  for (const char* model : kPagedModels) {
    const Script* scripts[] = {NewScript(model, 12), NewScript(model, 12)};
    std::vector<Follower>& group = groups.emplace_back();
    for (int index = 0; index < 12; ++index) group.push_back({scripts[index % 2]});
  }
  for (int move = 0; move < 12; ++move) {
    std::vector<std::jthread> clients;
    clients.reserve(groups.size());
    for (std::vector<Follower>& group : groups) {
      clients.emplace_back([&] { EXPECT_THAT(AdvanceTogether(client(), group), IsOk()); });
    }
    clients.clear();
    if (move != 2) continue;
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
  Start(PagedConfig());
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

  // A save must not vouch for pages that are no longer there.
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
  EXPECT_THAT(resumed.Export(), testing::AnyOf(IsOk(), IsRefused(Reason::kPoolFull),
                                               IsRefused(Reason::kContextFull)));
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
