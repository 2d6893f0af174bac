// The `rondo` command against a real server of a language model and of one of its layers.
#include <algorithm>
#include <csignal>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "safetensors/safetensors.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using Arguments = std::vector<std::string>;
using testing::ElementsAre;

class LanguageCommand : public testing::Test {
 protected:
  Exit Run(Arguments arguments, const std::string& model = "m") const {
    arguments.insert(arguments.end(), {"--model", model});
    return server_.Command(arguments);
  }

  // What the library draws after the prompt 3,1,4, as the command would print it.
  std::string Drawn(const client::GenerateOptions& options) const {
    client::Session session = server_.NewSession("m");
    const client::Generated generated = session.Generate({{3, 1, 4}}, options);
    EXPECT_THAT(session.Close(), IsOk());
    return absl::StrJoin(generated.token_ids, ",") + "\n";
  }

  std::vector<int64_t> ShapeOf(const std::string& tensor) const {
    return safetensors::File::Open(output_).value().Find(tensor).value().shape;
  }

  const TemporaryFolder folder_;
  const std::string input_ = folder_ / "input";
  const std::string output_ = folder_ / "output";
  TestServer server_{
      {.checkpoints = {{"m", SmallCheckpoint()},
                       {"layer", {.folder = SmallCheckpoint().folder, .index = 0}}},
       .limits = {{"save_interval_seconds", 0}, {"max_generate_tokens", kMostGenerateTokens}}},
      Device::kCpu,
      {{"--state-dir", folder_ / "state"}}};
};

TEST_F(LanguageCommand, GeneratePrintsWhatTheLibraryDraws) {
  EXPECT_EQ(
      Run({"generate", "--token-ids", "3,1,4", "--max-tokens", "9", "--temperature", "0"}).out,
      Drawn({.max_tokens = 9}));
  Arguments sampled = {"generate", "--token-ids",   "3,1,4", "--max-tokens", "3000", "--top-k",
                       "99",       "--temperature", "2",     "--top-p",      "0.99", "--seed",
                       "5"};
  client::GenerateOptions options{.max_tokens = 3000, .sampling = {2, 99, 0.99, 5}};
  EXPECT_THAT(Drawn(options), testing::EndsWith(absl::StrCat(",", kStopId, "\n")));
  EXPECT_EQ(Run(sampled).out, Drawn(options));
  sampled.emplace_back("--stop-at-end");
  EXPECT_EQ(Run(sampled).out, Drawn(options));
  sampled.back() = "--ignore-eos";
  EXPECT_EQ(std::ranges::count(Run(sampled).out, ','), 2999);
  sampled.back() = "--stop-ids=7,8";
  options.stop_token_ids = {7, 8};
  EXPECT_EQ(Run(sampled).out, Drawn(options));
  EXPECT_EQ(server_.Model("m").live_sessions, 0);
}

TEST_F(LanguageCommand, ASessionGoesOnFromTurnToTurn) {
  EXPECT_THAT(Run({"append", "--session", "s", "--token-ids", "3,1,4"}), Prints("position 3"));
  EXPECT_THAT(Run({"recall", "--session", "s"}), FailsWith("NOT_FOUND", "not generated"));
  std::string first = Run({"generate", "--session", "s", "--max-tokens", "4"}).out;
  EXPECT_THAT(Run({"save", "--session", "s"}), Prints("position 7"));
  const std::string second = Run({"generate", "--session", "s", "--max-tokens", "5"}).out;
  first.back() = ',';
  EXPECT_EQ(first + second, Drawn({.max_tokens = 9}));
  EXPECT_EQ(Run({"recall", "--session", "s"}).out, second);
  EXPECT_THAT(Run({"sessions"}), Prints("m\ts\t12\tdevice\t7\tno"));
}

TEST_F(LanguageCommand, ALostSessionIsReopenedOnlyWithTheFlag) {
  const Arguments generate = {"generate", "--session", "s", "--token-ids", "1"};
  const Arguments reopen = {"generate", "--session", "s", "--token-ids", "1", "--reopen"};
  const auto restart_after = [&](const auto& change_files) {
    server_.Stop();
    change_files();
    server_.Restart();
  };
  ASSERT_THAT(Run(generate), Succeeds());
  restart_after([&] { std::filesystem::remove_all(folder_ / "state"); });
  EXPECT_THAT(Run(generate), FailsWith("used before", "--reopen"));
  EXPECT_THAT(Run({"append", "--session", "s", "--token-ids", "1"}),
              FailsWith("used before", "--reopen"));
  ASSERT_THAT(Run({"sample", "--output", input_}, "layer"), Succeeds());
  EXPECT_THAT(Run({"append", "--session", "s", "--input", input_, "--output", output_}, "layer"),
              Prints("position 1"));
  EXPECT_THAT(Run(reopen).err, testing::HasSubstr("opened new session"));

  restart_after([&] {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder_ / "state")) {
      if (!entry.is_regular_file() || entry.file_size() < 4096) continue;
      std::string bytes = ReadFile(entry.path());
      bytes.back() ^= 1;
      WriteFile(entry.path(), bytes);
    }
  });
  EXPECT_THAT(Run(generate), FailsWith("DATA_LOSS", ""));
  EXPECT_THAT(Run(generate), FailsWith("DATA_LOSS", "--reopen"));
  EXPECT_THAT(Run(reopen), Succeeds());

  ASSERT_THAT(Run({"close", "--session", "s"}), Succeeds());
  restart_after([&] { std::filesystem::remove_all(folder_ / "state"); });
  EXPECT_THAT(Run(generate), Succeeds());
}

TEST(CommandAndCheckpoint, WaitsForTheServerAndNoticesOtherWeights) {
  const ReservedPort port;
  const TemporaryFolder home;
  const auto generate = [&] {
    return Process("rondo",
                   {"generate", "--server", port.address(), "--session", "s", "--token-ids", "1"},
                   {"XDG_STATE_HOME=" + home.path().native()});
  };
  const auto serve = [&](const std::string& model_type) {
    return TestServer(Flags{{"--checkpoint", SmallCheckpoint(model_type).folder},
                            {"--listen", port.address()},
                            {"--state-dir", home / model_type}});
  };
  {
    Process early = generate();
    ASSERT_TRUE(Eventually([&] { return early.err().ends_with('\n'); }));
    EXPECT_THAT(early.err(), testing::HasSubstr("waiting for a server"));
    const TestServer server = serve("mamba2");
    EXPECT_THAT(early.Wait(), Succeeds());
  }
  const TestServer server = serve("gated_deltanet");
  EXPECT_THAT(generate().Wait(), FailsWith("other weights", "--reopen"));
}

TEST_F(LanguageCommand, InterruptPrintsExactlyWhatTheSessionHolds) {
  Process generate =
      server_.StartCommand({"generate", "--model", "m", "--session", "s", "--token-ids", "1",
                            "--max-tokens", absl::StrCat(kMostGenerateTokens), "--ignore-eos"});
  ASSERT_TRUE(Eventually([&] {
    const auto session = server_.client().GetSession("m", "s");
    return session.ok() && session->position > 1;
  }));
  generate.Signal(SIGINT);
  const Exit exit = generate.Wait();
  EXPECT_THAT(exit, FailsWith("CANCELLED", "reached position"));
  EXPECT_EQ(exit.out, Run({"recall", "--session", "s"}).out);
  const int64_t printed = std::ranges::count(exit.out, ',') + 1;
  EXPECT_EQ(server_.client().GetSession("m", "s").value().position, 1 + printed);
}

TEST_F(LanguageCommand, AppendWritesTheReadoutOrTheLayersOutput) {
  const Arguments append = {"append", "--session", "s", "--input", input_, "--output", output_};
  const auto with = [&](const std::string& flag) {
    Arguments arguments = append;
    arguments.push_back(flag);
    return Run(arguments);
  };
  ASSERT_THAT(Run({"sample", "--tokens", "20", "--output", input_}), Succeeds());
  ASSERT_THAT(with("--split=3"), Prints("position 20"));
  EXPECT_THAT(ShapeOf("logits"), ElementsAre(1, 101));
  ASSERT_THAT(with("--readout=hidden"), Succeeds());
  EXPECT_THAT(ShapeOf("hidden"), ElementsAre(20, 64));

  const auto write_ids = [&](const std::vector<int64_t>& ids) {
    const safetensors::Tensor tensor{
        safetensors::ElementType::Int64(), {std::ssize(ids)}, std::as_bytes(std::span(ids))};
    ASSERT_THAT(safetensors::Write(input_, {{"token_ids", tensor}}), IsOk());
  };
  write_ids({1, 2});
  ASSERT_THAT(with("--readout=log_probabilities"), Prints("position 42"));
  EXPECT_THAT(ShapeOf("log_probabilities"), ElementsAre(2));
  EXPECT_THAT(Run(append, "layer"), FailsWith("INVALID_ARGUMENT", "I64"));
  write_ids({(int64_t{1} << 32) + 1});
  EXPECT_THAT(Run(append), FailsWith("INVALID_ARGUMENT", "4294967297"));

  ASSERT_THAT(Run({"sample", "--tokens", "20", "--output", input_}, "layer"), Succeeds());
  EXPECT_THAT(Run(append), FailsWith("INVALID_ARGUMENT", "token_ids"));
  ASSERT_THAT(Run(append, "layer"), Prints("position 20"));
  EXPECT_THAT(ShapeOf("output"), ElementsAre(20, 64));
}

TEST_F(LanguageCommand, BadFlagsOpenNoSession) {
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{"--token-ids", "1,101"}, "101 at index 1"},
      {{"--token-ids", "1,,2"}, "not a token id"},
      {{"--token-ids", "1", "--max-tokens", "1000000"}, "max_generate_tokens"},
      {{"--token-ids", "1", "--temperature", "nan"}, "temperature"},
      {{"--token-ids", "1", "--top-p", "0"}, "top_p"},
      {{"--token-ids", "1", "--stop-ids", "101"}, "101"},
      {{}, "prompt"}};
  for (auto [arguments, cause] : cases) {
    arguments.insert(arguments.begin(), {"generate", "--session", "s"});
    EXPECT_THAT(Run(arguments), FailsWith("INVALID_ARGUMENT", cause));
  }
  EXPECT_THAT(Run({"bench", "--rate", "5"}), FailsWith("INVALID_ARGUMENT", "--rate"));
  EXPECT_EQ(server_.Model("m").live_sessions, 0);
}

TEST_F(LanguageCommand, BenchReportsWhatTheServerDid) {
  const Exit exit = Run({"bench", "--duration", "0.2", "--sessions", "3", "--prompt-tokens", "10",
                         "--prefill-sessions", "2", "--prefill-tokens", "50"});
  ASSERT_THAT(exit, testing::AllOf(Prints("first token"), Prints("between tokens")));
  const auto number_after = [&](const std::string& words) {
    return std::stoi(exit.out.substr(exit.out.find(words) + words.size()));
  };
  const int rounds = number_after("prefill: ") + 1;  // One is untimed.
  EXPECT_TRUE(Eventually([&] {
    return server_.Metric("rondo_tokens_total", {"prefill"}) == rounds * 2 * 50 + 3 * 10;
  })) << exit.out;
  EXPECT_GT(number_after("3 sessions, "), 0);
  EXPECT_EQ(server_.Model("m").live_sessions, 0);
}

}  // namespace
}  // namespace rondo::test
