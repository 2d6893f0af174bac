// The `rondo` command against a real server.
#include <csignal>
#include <filesystem>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "safetensors/safetensors.h"
#include "tests/e2e/harness/checked_session.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using safetensors::File;
using testing::AllOf;
using testing::HasSubstr;

class Command : public testing::Test {
 protected:
  explicit Command(const Config& config = SmallConfig()) : server_(config) {
    WriteInput(Random(20));
  }

  const OperatorSpec& spec() const { return server_.op("m").spec; }
  Tokens Random(int64_t count) const { return {spec(), count, /*seed=*/1}; }

  void WriteInput(const Tokens& tokens) const {
    const Inputs inputs(spec(), tokens);
    safetensors::Tensors tensors;
    for (const auto& view : inputs.views())
      tensors[view.name] = {view.dtype, view.shape, view.data};
    ASSERT_THAT(safetensors::Write(input_, tensors), IsOk());
  }

  // On the session "s".
  Exit Run(std::vector<std::string> arguments) const {
    arguments.insert(arguments.end(), {"--session", "s"});
    return server_.Command(arguments);
  }

  Exit Append(std::vector<std::string> flags = {}) const {
    flags.insert(flags.begin(), {"append", "--input", input_, "--output", output_});
    return Run(flags);
  }

  int64_t OutputTokens() const {
    return File::Open(output_).value().Find("output").value().shape[0];
  }

  // -1 if there is no such session.
  int64_t Position() const {
    const auto session = server_.client().GetSession("m", "s");
    return session.ok() ? session->position : -1;
  }

  TestServer server_;
  const TemporaryFolder folder_;
  const std::string input_ = folder_ / "input";
  const std::string output_ = folder_ / "output";
  const std::string state_ = folder_ / "state";
};

TEST_F(Command, AppendOpensThenGoesOn) {
  EXPECT_THAT(Append().err, HasSubstr("opened"));
  const std::string first = ReadFile(output_);
  const Exit second = Append();
  EXPECT_THAT(second, Prints("position 40"));
  EXPECT_EQ(second.err, "");
  EXPECT_TRUE(ReadFile(output_) != first);
  EXPECT_THAT(Run({"status"}), Prints("position 40"));

  EXPECT_THAT(Run({"close"}), Succeeds());
  EXPECT_THAT(Run({"close"}), Succeeds());
  EXPECT_THAT(Run({"status"}), FailsWith("NOT_FOUND", "closed"));
  EXPECT_THAT(Append().err, HasSubstr("opened"));
  EXPECT_TRUE(ReadFile(output_) == first);
}

TEST_F(Command, AppendKeepsToTheGivenPosition) {
  EXPECT_THAT(Append({"--position", "20"}), FailsWith("NOT_FOUND", "unknown"));
  EXPECT_THAT(Append({"--position", "0"}), Succeeds());
  EXPECT_THAT(Append({"--position", "0"}), FailsWith("FAILED_PRECONDITION", "position 20"));
  EXPECT_THAT(Append({"--position", "20"}), Prints("position 40"));
}

TEST_F(Command, AppendAcceptsZeroTokens) {
  WriteInput(Random(0));
  EXPECT_THAT(Append(), Prints("position 0"));
  EXPECT_EQ(OutputTokens(), 0);
}

TEST_F(Command, FailurePartWayKeepsTheOutputsSoFar) {
  Tokens tokens = Random(20);
  tokens.Set(Role::kGate, 17, 0, 1);
  WriteInput(tokens);
  EXPECT_THAT(Append({"--split", "1,5"}), FailsWith("INVALID_ARGUMENT", "reached position 16"));
  EXPECT_EQ(Position(), 16);
  EXPECT_EQ(OutputTokens(), 16);

  // With nothing to add, an earlier output stays.
  EXPECT_THAT(Append(), FailsWith("INVALID_ARGUMENT", ""));
  EXPECT_EQ(OutputTokens(), 16);
}

TEST_F(Command, InterruptOrHangUpKeepsTheOutputsSoFar) {
  WriteInput(Random(20'000));
  // Returns whether the signal came before the command had finished.
  const auto interrupt = [&](int signal) {
    Process append = server_.StartCommand(
        {"append", "--session", "s", "--input", input_, "--output", output_, "--split", "1"});
    EXPECT_TRUE(Eventually([&] { return Position() > 0; }));
    append.Signal(signal);
    const Exit exit = append.Wait();
    EXPECT_THAT(exit, testing::AnyOf(FailsWith("CANCELLED", "reached position"), Succeeds()));
    EXPECT_EQ(OutputTokens(), Position());
    EXPECT_THAT(Run({"close"}), Succeeds());
    return exit.code != 0;
  };
  for (const int signal : {SIGINT, SIGHUP}) {
    EXPECT_TRUE(Eventually([&] { return interrupt(signal); })) << "it ignores signal " << signal;
  }
}

TEST_F(Command, ControlCharactersInNamesAreEscaped) {
  const std::string name = "é\x1b[2J\u009b\n";
  const std::string shown = R"(é\033[2J\302\233\n)";
  ASSERT_THAT(safetensors::Write(state_, {{name, {DType::kFp32, {0}, {}}}}, {{name, name}}),
              IsOk());
  EXPECT_THAT(Process("rondo", {"inspect", "--input", state_}).Wait(),
              Prints(shown + ": " + shown + "\n" + shown + ": fp32"));
  const Exit opened =
      server_.Command({"append", "--session", name, "--input", input_, "--output", output_});
  EXPECT_THAT(opened, Prints(shown));
  EXPECT_THAT(opened.err, HasSubstr(shown));
  EXPECT_THAT(server_.Command({"sessions"}), Prints("m\t" + shown + "\t20"));
  EXPECT_THAT(server_.Command({"status", "--session", name}), Prints(shown));
  EXPECT_THAT(Run({"import", "--input", folder_ / (name + "\xe9")}),
              FailsWith("NOT_FOUND", shown + R"(\351)"));
  EXPECT_THAT(Run({"close", name}), FailsWith("INVALID_ARGUMENT", shown));
}

TEST_F(Command, BadFilesAndFlagsChangeNothing) {
  const auto append = [&](const std::string& input, const std::string& output) {
    return Run({"append", "--input", input, "--output", output});
  };
  EXPECT_THAT(append(input_, folder_ / "absent/output"),
              FailsWith("cannot write", "absent/output"));
  EXPECT_THAT(append(input_, folder_.path()), FailsWith("cannot write", "directory"));
  EXPECT_THAT(append(folder_ / "absent", output_), FailsWith("NOT_FOUND", "absent"));
  EXPECT_THAT(append(DataFolder() / "vectors/ssd/input.safetensors", output_),
              FailsWith("INVALID_ARGUMENT", "'q' is missing"));
  EXPECT_THAT(append(DataFolder() / "vectors/kda/input.safetensors", output_),
              FailsWith("INVALID_ARGUMENT", "bf16"));
  EXPECT_THAT(Run({"append", "--input", input_}), FailsWith("INVALID_ARGUMENT", "--output"));
  EXPECT_THAT(Append({"--readout", "hidden"}), FailsWith("INVALID_ARGUMENT", "language model"));
  EXPECT_THAT(Run({"generate", "--input", input_}), FailsWith("INVALID_ARGUMENT", "language"));
  EXPECT_THAT(Append({"--split", "4,0"}), FailsWith("INVALID_ARGUMENT", "--split"));
  EXPECT_THAT(Append({"--position", "-1"}), FailsWith("INVALID_ARGUMENT", "--position"));
  EXPECT_THAT(Append({"--timeout", "nan"}), FailsWith("INVALID_ARGUMENT", "--timeout"));
  EXPECT_THAT(Append({"--model", "nope"}), FailsWith("NOT_FOUND", "nope"));
  EXPECT_THAT(server_.Command({"close"}), FailsWith("INVALID_ARGUMENT", "--session"));
  EXPECT_THAT(server_.Command({"close", "--session", "\xff"}),
              FailsWith("INVALID_ARGUMENT", "UTF-8"));
  EXPECT_THAT(Run({"import", "--input", input_}), FailsWith("INVALID_ARGUMENT", "'state'"));
  EXPECT_THAT(Run({"export", "--output", output_}), FailsWith("NOT_FOUND", "unknown"));
  std::filesystem::resize_file(input_, 1000);
  EXPECT_THAT(Append(), FailsWith("INVALID_ARGUMENT", "truncated"));

  EXPECT_EQ(Position(), -1);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_.path()), {}), 1);
}

TEST_F(Command, ImportRestoresWhatExportSaved) {
  ASSERT_THAT(Append(), Succeeds());
  ASSERT_THAT(Run({"export", "--output", state_}), Succeeds());
  ASSERT_THAT(Append(), Succeeds());
  const std::string expected = ReadFile(output_);
  EXPECT_THAT(Run({"import", "--input", state_}), FailsWith("ALREADY_EXISTS", "exists"));
  ASSERT_THAT(Run({"close"}), Succeeds());
  EXPECT_THAT(Run({"import", "--input", state_}), Prints("position 20"));
  EXPECT_THAT(Append(), Prints("position 40"));
  EXPECT_TRUE(ReadFile(output_) == expected);

  ASSERT_THAT(Run({"close"}), Succeeds());
  const File saved = File::Open(state_).value();
  const std::string whole = ReadFile(state_);
  WriteFile(output_, whole.substr(0, whole.size() - 1));
  EXPECT_THAT(Run({"import", "--input", output_}), FailsWith("INVALID_ARGUMENT", "truncated"));
  EXPECT_THAT(Run({"import", "--input", folder_ / "absent"}), FailsWith("NOT_FOUND", "absent"));
  EXPECT_THAT(Run({"import", "--input", folder_.path()}), FailsWith("cannot read", "directory"));
  ASSERT_THAT(safetensors::Write(state_, saved.tensors()), IsOk());
  EXPECT_THAT(Run({"import", "--input", state_}), Prints("position 0"));
}

TEST_F(Command, ForkKeepAndSessions) {
  ASSERT_THAT(Append(), Succeeds());
  EXPECT_THAT(Run({"fork", "--to", "a\tb", "--position", "19"}), FailsWith("PRECONDITION", "20"));
  EXPECT_THAT(Run({"fork", "--to", "a\tb"}), Prints("position 20"));
  EXPECT_THAT(Run({"fork", "--to", "a\tb"}), FailsWith("ALREADY_EXISTS", ""));
  ASSERT_THAT(Append(), Succeeds());
  ASSERT_THAT(Run({"keep"}), Succeeds());
  EXPECT_EQ(server_.Command({"sessions"}).out,
            "model\tsession\tposition\ttier\tsaved\tkept\n"
            "m\ta\\tb\t20\tdevice\t-\tno\n"
            "m\ts\t40\tdevice\t-\tyes\n");
  ASSERT_THAT(Run({"keep", "--off"}), Succeeds());
  EXPECT_FALSE(server_.client().GetSession("m", "s").value().kept);
  EXPECT_THAT(Run({"save"}), FailsWith("FAILED_PRECONDITION", "state"));
}

TEST_F(Command, StatusTellsWhetherTheServerIsReady) {
  EXPECT_THAT(server_.Command({"status"}),
              AllOf(Prints("ready on cpu"), Prints("fp32 [2, 16, 32]")));
  const Exit quiet = server_.Command({"status", "--quiet"});
  EXPECT_THAT(quiet, Succeeds());
  EXPECT_EQ(quiet.out, "");
  const std::string proxy = "=http://" + server_.metrics_address();
  EXPECT_THAT(Process("rondo", {"status", "--server", server_.address()},
                      {"grpc_proxy" + proxy, "no_grpc_proxy=nothing"})
                  .Wait(),
              Succeeds());
  server_.Stop();
  EXPECT_THAT(server_.Command({"status", "--wait", "0"}), FailsWith("UNAVAILABLE", "refused"));
}

TEST_F(Command, SampleIsAValidInputThatInspectCanRead) {
  ASSERT_THAT(server_.Command({"sample", "--tokens", "7", "--output", input_}), Succeeds());
  EXPECT_THAT(Append(), Prints("position 7"));

  const std::vector<float> values = {3, -4};
  ASSERT_THAT(
      safetensors::Write(state_, {{"x", {DType::kFp32, {2}, std::as_bytes(std::span(values))}}}),
      IsOk());
  EXPECT_THAT(Process("rondo", {"inspect", "--input", state_}).Wait(),
              Prints("x: fp32 [2], norm 5, ends with 3 -4"));
}

struct BenchRow {
  int64_t appends = 0;
  int64_t refused = 0;
  int64_t unsent = 0;
};

BenchRow ReadRow(const Exit& exit, const std::string& phase) {
  std::istringstream fields(exit.out.substr(exit.out.find("\n" + phase)));
  std::string name;
  BenchRow row;
  fields >> name >> row.appends >> row.refused >> row.unsent;
  return row;
}

TEST_F(Command, BenchReportsWhatTheServerDid) {
  int64_t decodes = 0;
  int64_t prefills = 0;
  // On a busy machine, so short a run may end before it has sent anything.
  ASSERT_TRUE(Eventually([&] {
    const Exit exit = server_.Command({"bench", "--duration", "0.3", "--sessions", "5", "--rate",
                                       "0", "--tokens", "2", "--sessions-per-message", "2",
                                       "--prefill-rate", "100", "--prefill-tokens", "50"});
    EXPECT_THAT(exit, Prints("p99"));
    decodes += ReadRow(exit, "decode").appends;
    prefills += ReadRow(exit, "prefill").appends;
    return decodes > 0 && prefills > 0;
  }));
  EXPECT_TRUE(Eventually([&] {
    return server_.Metric("rondo_tokens_total", {"decode"}) == 2 * decodes &&
           server_.Metric("rondo_tokens_total", {"prefill"}) == 50 * prefills;
  })) << decodes
      << " decodes and " << prefills << " prefills";
  EXPECT_EQ(server_.Model("m").live_sessions, 0);
}

TEST_F(Command, BenchKeepsItsScheduleWhateverTheServerCanTake) {
  const Exit exit = server_.Command({"bench", "--duration", "0.1", "--sessions", "1", "--rate",
                                     "1e6", "--prefill-sessions", "0"});
  ASSERT_THAT(exit, Succeeds());
  const BenchRow row = ReadRow(exit, "decode");
  EXPECT_NEAR(row.appends + row.refused + row.unsent, 100'000, 2000);
}

class CommandUnderLimits : public Command {
 protected:
  CommandUnderLimits()
      : Command(SmallConfig({{"max_queued_appends", 2},
                             {"max_queued_appends_per_session", 2},
                             {"max_message_bytes", 1 << 16},
                             {"state_pool_bytes", 1 << 18}})) {}
};

TEST_F(CommandUnderLimits, BenchCountsRefusals) {
  BenchRow row;
  // On a busy machine, so short a run may end before it has sent anything.
  ASSERT_TRUE(Eventually([&] {
    const Exit exit = server_.Command({"bench", "--duration", "0.3", "--sessions", "4",
                                       "--sessions-per-message", "4", "--prefill-sessions", "0"});
    EXPECT_THAT(exit, Succeeds());
    row = ReadRow(exit, "decode");
    return row.appends + row.refused > 0;
  }));
  EXPECT_EQ(row.refused, row.appends);  // Two of each message's four appends fit in the queue.
  EXPECT_EQ(row.refused, server_.Metric("rondo_refusals_total"));
}

TEST_F(CommandUnderLimits, BenchClosesItsSessionsAfterAFailure) {
  EXPECT_THAT(server_.Command({"bench", "--sessions", "100"}),
              FailsWith("RESOURCE_EXHAUSTED", "state_pool_bytes"));
  EXPECT_EQ(server_.Model("m").live_sessions, 0);
}

TEST_F(CommandUnderLimits, AppendSplitsLongInputs) {
  WriteInput(Random(1000));
  EXPECT_THAT(Append(), Prints("position 1000"));
  EXPECT_EQ(OutputTokens(), 1000);
}

class CommandWithExpiry : public Command {
 protected:
  CommandWithExpiry() : Command(SmallConfig({{"idle_timeout_seconds", 0.001}})) {}
};

TEST_F(CommandWithExpiry, AppendReopensAnExpiredSessionOnlyWithTheFlag) {
  ASSERT_THAT(Append(), Succeeds());
  ASSERT_TRUE(Eventually([&] { return Position() == -1; }));
  EXPECT_THAT(Append(), FailsWith("NOT_FOUND", "expired"));
  EXPECT_THAT(Append({"--reopen"}), Prints("position 20"));
}

TEST(CommandWithManyModels, NeedsTheModelsName) {
  EXPECT_THAT(SharedServer().Command({"close", "--session", "s"}),
              FailsWith("INVALID_ARGUMENT", "kda-fp32"));
}

}  // namespace
}  // namespace rondo::test
