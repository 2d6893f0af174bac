// What an operator of the server sees: start-up, metrics, logs and shutdown.
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "client/append_stream.h"
#include "kernels/slot.h"
#include "rapidjson/document.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/raw_session.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

void ExpectStartupError(const Flags& flags, const std::string& cause) {
  const Exit exit = Process("rondo-server", ServerArguments(flags)).Wait();
  EXPECT_THAT(exit, FailsWith(cause, cause));
  EXPECT_THAT(exit.err, Not(HasSubstr("serving gRPC")));
  const std::vector<std::string> lines = absl::StrSplit(exit.err, '\n', absl::SkipEmpty());
  EXPECT_THAT(lines, testing::Contains(HasSubstr(cause)).Times(1));
}

TEST(Startup, BadConfigIsNamed) {
  const TemporaryFolder folder;
  const auto expect = [&](const std::string& text, const std::string& cause) {
    WriteFile(folder / "config.json", text);
    ExpectStartupError({{"--config", folder / "config.json"}}, cause);
  };
  const auto model = [](const std::string& fields) {
    return R"({"models": [{"name": "m", "operator": {"dtype": "fp32", )" + fields + "}}]}";
  };
  const std::string sizes = R"("key_heads": 1, "value_heads": 1, "key_dim": 8, "value_dim": 8)";
  expect("{", "config.json");
  expect(R"({"modles": []})", "modles");
  expect(model(R"("family": "lstm")"), "lstm");
  expect(model(R"("family": "diagonal", "width": 0)"), "width");
  expect(model(R"("family": "ssd", "parameters": "absent.safetensors", )" + sizes),
         "absent.safetensors");
  ExpectStartupError({{"--config", folder / "absent.json"}}, "absent.json");
  ExpectStartupError(
      {{"--config", WriteConfig(SmallConfig({{"state_pool_bytes", 1024}}), folder.path())}},
      "state_pool_bytes");
}

TEST(Startup, RenamedParameterIsNamed) {
  const TemporaryFolder folder;
  const std::string config =
      WriteConfig({.models = {{"m", FamilyModels().at("ssd-fp32")}}}, folder.path());
  std::string parameters = ReadFile(folder / "m.safetensors");
  parameters.replace(parameters.find("dt_bias"), 7, "dt_base");
  WriteFile(folder / "m.safetensors", parameters);
  ExpectStartupError({{"--config", config}}, "dt_b");
}

TEST(Startup, PortInUseIsNamed) {
  const TestServer server(SmallConfig());
  const TemporaryFolder folder;
  const std::string config = WriteConfig(SmallConfig(), folder.path());
  for (const auto& [flag, address] :
       Flags{{"--listen", server.address()}, {"--metrics-listen", server.metrics_address()}}) {
    ExpectStartupError({{"--config", config}, {flag, address}}, address);
  }
}

TEST(Startup, AFailedStartDoesNotLookLikeACrash) {
  const TemporaryFolder folder;
  TestServer server(SmallConfig(), Device::kCpu, {{"--state-dir", folder / "state"}});
  const RawSession session(server, "m");
  server.Stop();
  for (const std::string flag : {"--listen", "--metrics-listen", "--health-listen"}) {
    ExpectStartupError({{"--config", WriteConfig(SmallConfig(), folder.path())},
                        {"--state-dir", folder / "state"},
                        {flag, SharedServer().address()}},
                       SharedServer().address());
  }
  server.Restart();
  EXPECT_THAT(session.Send(session.Append(0, 1)), IsOk());
}

TEST(Startup, SigtermWhileTheConfigIsReadExitsCleanly) {
  const TemporaryFolder folder;
  const std::string config = folder / "pipe";
  ASSERT_EQ(mkfifo(config.c_str(), S_IRWXU), 0);
  Process server("rondo-server", ServerArguments({{"--config", config}}));
  // Opening the pipe waits until the server has opened it. The server then blocks on reading it.
  const std::ofstream writer(config);
  server.Signal(SIGTERM);
  // Exit code 0 shows that a handler ran. Without one, a container's PID 1 would ignore the signal.
  EXPECT_THAT(server.Wait(), Succeeds());
}

TEST(Startup, SessionsAreDurableByDefaultAndOutliveAHangUp) {
  const TemporaryFolder home;
  const ReservedPort port;
  const std::string config = WriteConfig(SmallConfig(), home.path());
  // Returns whether the server had the session, and leaves it open.
  const auto run = [&](const std::string& state_home) {
    Process server("rondo-server",
                   {"--config", config, "--device", "cpu", "--listen", port.address(),
                    "--metrics-listen", "127.0.0.1:0"},
                   {"HOME=" + home.path().string(), "XDG_STATE_HOME=" + state_home});
    EXPECT_TRUE(Eventually([&] { return absl::StrContains(server.err(), "serving gRPC"); }));
    const client::Client client(port.address());
    const bool found = client.GetSession("m", "s").ok();
    if (!found) {
      EXPECT_THAT(client::Session(client, client.ListModels().value().models.at(0), "s").Append({}),
                  IsOk());
    }
    server.Signal(SIGHUP);
    EXPECT_THAT(server.Wait(), Succeeds());
    return found;
  };
  const std::string folder = "rondo/" + port.address().substr(port.address().find(':') + 1);
  EXPECT_FALSE(run(""));
  EXPECT_TRUE(std::filesystem::exists(home.path() / ".local/state" / folder));
  EXPECT_FALSE(run(home / "elsewhere"));
  EXPECT_TRUE(std::filesystem::exists(home.path() / "elsewhere" / folder));
  EXPECT_TRUE(run("not/absolute"));
}

TEST(Startup, BadCheckpointIsNamed) {
  const TemporaryFolder folder;
  ExpectStartupError({{"--checkpoint", folder / "absent"}}, "absent");
  ExpectStartupError({{"--checkpoint", folder.path()}, {"--config", "x"}}, "excludes");
}

TEST(Startup, MissingGpuIsAnError) { ExpectStartupError({{"--device", "cuda:99"}}, "cuda:99"); }

class Lifecycle : public DeviceTest {};
RONDO_ON_EACH_DEVICE(Lifecycle);

TEST_P(Lifecycle, ServerDescribesItself) {
  const TestServer& server = SharedServer(GetParam());
  EXPECT_THAT(server.client().ListModels().value().device,
              StartsWith(GetParam() == Device::kCpu ? "cpu" : "cuda:0"));
  const client::ModelInfo model = server.Model("gla-fp32");
  EXPECT_EQ(model.kind, "operator");
  EXPECT_EQ(model.family, "gla");
  ASSERT_THAT(model.inputs, ElementsAre(IsTensor("q", {1, 32}), IsTensor("k", {1, 32}),
                                        IsTensor("v", {2, 16}), IsTensor("g", {2, 32})));
  EXPECT_EQ(model.inputs[0].max, std::nullopt);
  EXPECT_EQ(model.inputs[3].max, 0);
  EXPECT_THAT(model.outputs, ElementsAre(IsTensor("output", {2, 16})));
  EXPECT_THAT(model.state, ElementsAre(IsTensor("state", {2, 16, 32})));
}

TEST_P(Lifecycle, SigtermAnswersTheWorkInFlight) {
  constexpr int64_t kPiece = 100;
  constexpr int64_t kPieces = 200;
  TestServer server(SmallConfig(), GetParam());
  const RawSession session(server, "m", kPiece * kPieces);
  client::AppendStream idle(server.client());
  const client::SessionAppend nothing = session.Append(0, 0);
  ASSERT_THAT(idle.Send({&nothing, 1}).get(), ElementsAre(IsOk()));

  client::AppendStream stream(server.client());
  std::vector<std::future<std::vector<client::AppendResult>>> replies(kPieces);
  for (int64_t i = 0; i < kPieces; ++i) {
    const client::SessionAppend append = session.Append(i * kPiece, kPiece);
    replies[i] = stream.Send({&append, 1});
  }
  ASSERT_THAT(replies.front().get(), ElementsAre(IsOk()));
  replies.erase(replies.begin());
  server.Stop();

  // The replies must be commits, then one UNAVAILABLE, and then only failures.
  bool stopped = false;
  for (auto& reply : replies) {
    const absl::Status status = reply.get().front().status;
    EXPECT_TRUE(stopped ? !status.ok() : status.ok() || absl::IsUnavailable(status)) << status;
    stopped |= !status.ok();
  }
  EXPECT_TRUE(absl::IsUnavailable(session.Get().status()));
}

TEST(Metrics, CountWhatHappened) {
  const TestServer server(SmallConfig());
  const RawSession session(server, "m");
  const client::SessionAppend prefill = session.Append(0, 100);
  ASSERT_THAT(session.Send(prefill), IsOk());
  ASSERT_THAT(session.Send(prefill), IsOk());
  ASSERT_THAT(session.Send(session.Append(100, 3)), IsOk());
  ASSERT_THAT(session.Send(session.Append(5, 1)), IsRefused(client::Reason::kWrongPosition));

  const auto expect = [&](std::string_view name, const std::vector<std::string>& labels,
                          double value) {
    EXPECT_TRUE(Eventually([&] { return server.Metric(name, labels) == value; }))
        << name << " is " << server.Metric(name, labels) << ", not " << value;
  };
  expect("rondo_tokens_total", {R"(model="m")", R"(phase="prefill")"}, 100);
  expect("rondo_tokens_total", {R"(model="m")", R"(phase="decode")"}, 3);
  expect("rondo_batch_tokens_sum", {}, 103);
  expect("rondo_replays_total", {}, 1);
  expect("rondo_refusals_total", {R"(reason="wrong_position")"}, 1);
  expect("rondo_refusals_total", {}, 1);
  expect("rondo_sessions", {R"(model="m")"}, 1);
  expect("rondo_queued_appends", {}, 0);
  expect("rondo_tier_bytes", {}, 64 << 20);
  expect("rondo_build_info", {}, 1);
  EXPECT_GT(server.Metric("process_resident_memory_bytes"), 1 << 20);
  EXPECT_THAT(server.Metric("process_open_fds"),
              AllOf(testing::Gt(3), testing::Lt(server.Metric("process_max_fds"))));
  for (const std::string stage : {"queue", "copy", "kernel", "total"}) {
    expect("rondo_append_duration_seconds_count", {R"(phase="prefill")", "stage=\"" + stage}, 1);
  }
  EXPECT_GT(server.Metric("rondo_append_duration_seconds_sum", {R"(stage="kernel")"}), 0);
  EXPECT_THAT(server.Scrape(), AllOf(HasSubstr(R"(le="1e-05")"), HasSubstr(R"(le="10")"),
                                     Not(HasSubstr(session.id()))));

  const double used = server.Metric("rondo_tier_used_bytes");
  ASSERT_THAT(session.Close(), IsOk());
  expect("rondo_sessions", {}, 0);
  expect("rondo_tier_used_bytes", {}, used - SlotBytes(server.op("m").spec));
}

TEST(Metrics, EachAppendOfAMessageCountsOnce) {
  const TestServer server(SmallConfig());
  const std::vector<RawSession> sessions = {{server, "m"}, {server, "m"}, {server, "m"},
                                            {server, "m"}, {server, "m"}, {server, "m"}};
  const auto decodes = [&](const std::string& series, const std::string& label = "") {
    return server.Metric("rondo_append_duration_seconds_" + series,
                         {R"(phase="decode")", R"(stage="total")", label});
  };
  const double before = decodes("count");
  const std::vector<client::SessionAppend> appends = {
      sessions[0].Append(0, 1), sessions[1].Append(0, 1), sessions[2].Append(9, 1),
      sessions[3].Append(0, 2), sessions[4].Append(0, 2), sessions[5].Append(0, 100)};
  server.client().Append(appends);

  EXPECT_EQ(server.Metric("rondo_tokens_total", {R"(phase="decode")"}), 6);
  EXPECT_EQ(server.Metric("rondo_tokens_total", {R"(phase="prefill")"}), 100);
  EXPECT_EQ(decodes("count"), before + 4);
  EXPECT_EQ(decodes("bucket", R"(le="10")"), before + 4);
  EXPECT_EQ(decodes("bucket", R"(le="1e-05")"), 0);
}

TEST(Logs, JsonFormatGivesOneObjectALine) {
  const TemporaryFolder folder;
  TestServer server(SmallConfig(), Device::kCpu,
                    {{"--log-format", "json"}, {"--state-dir", folder / "\"é\xE9\n"}});
  client::Session session(server.client(), server.Model("m"), "a \"quoted\"\nid");
  ASSERT_THAT(session.Append({}), IsOk());
  const std::vector<std::string> lines = absl::StrSplit(server.Stop(), '\n', absl::SkipEmpty());
  EXPECT_THAT(lines, testing::Contains(HasSubstr(R"(\"\u00E9\uFFFD\n holds 0 sessions)")));
  for (const std::string& line : lines) {
    rapidjson::Document entry;
    ASSERT_TRUE(entry.Parse<rapidjson::kParseValidateEncodingFlag>(line.c_str()).IsObject())
        << line;
    EXPECT_TRUE(entry.HasMember("level") && entry.HasMember("message")) << line;
  }
}

}  // namespace
}  // namespace rondo::test
