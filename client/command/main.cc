// The `rondo` command: flags, and the report of a failure. docs/command.md is its manual.
#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <iostream>
#include <limits>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "client/command/bench.h"
#include "client/command/commands.h"
#include "utf8_validity.h"

namespace rondo::command {
namespace {

constexpr double kDaySeconds = 86'400;
constexpr int kMaxBenchSessions = 16'384;
constexpr int64_t kMaxCount = std::numeric_limits<int64_t>::max();

struct Flags {
  Target target;
  double timeout_seconds = 60;
  double wait_seconds = 2;
  std::filesystem::path input;
  std::filesystem::path output;
  AppendArguments append;
  RewindArguments rewind;
  BenchArguments bench;
  int64_t sample_tokens = 1;
  uint32_t seed = 0;
};

std::chrono::milliseconds Milliseconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

// Unlike CLI::Range, this refuses NaN.
template <typename Number>
CLI::Validator Within(Number min, Number max) {
  const auto check = [=](const std::string& text) {
    Number value{};
    if (CLI::detail::lexical_cast(text, value) && value >= min && value <= max)
      return std::string();
    return absl::StrCat("'", text, "' is not a number from ", min, " to ", max);
  };
  return {check, ""};
}

std::string CheckSessionId(const std::string& id) {
  return !id.empty() && utf8_range::IsStructurallyValid(id) ? "" : "must be UTF-8, and not empty";
}

void AddTargetFlags(CLI::App& app, Flags& flags) {
  app.add_option("--server", flags.target.server, "The server's gRPC address")
      ->type_name("HOST:PORT");
  app.add_option("--model", flags.target.model, "Needed if the server has several");
  app.add_option("--session", flags.target.session, "The session's id")->check(CheckSessionId);
  app.add_option("--timeout", flags.timeout_seconds, "Seconds for each call, with its retries")
      ->check(Within(1e-3, kDaySeconds));
}

void AddPositionFlag(CLI::App& app, std::optional<int64_t>& position) {
  app.add_option("--position", position, "Fail unless the session is at this position")
      ->check(Within<int64_t>(0, kMaxCount));
}

void AddAppendFlags(CLI::App& app, AppendArguments& append) {
  app.add_option("--input", append.input, "A safetensors file of the model's inputs")->required();
  app.add_option("--output", append.output, "Where to write the outputs")->required();
  AddPositionFlag(app, append.position);
  app.add_option("--split", append.split, "Send pieces of these lengths, the last one repeating")
      ->delimiter(',')
      ->default_str("")
      ->check(Within<int64_t>(1, kMaxCount));
  app.add_flag("--reopen", append.reopen, "Start an expired session again from zeros");
  app.add_flag("--draft", append.draft, "Let `rewind` take these tokens back; at most 8");
}

void AddRewindFlags(CLI::App& app, RewindArguments& rewind) {
  app.add_option("--tokens", rewind.tokens, "How many to take back")
      ->required()
      ->default_str("")
      ->check(Within<int64_t>(0, kMaxCount));
  AddPositionFlag(app, rewind.position);
}

void AddWorkloadFlags(CLI::App& app, const std::string& prefix, const std::string& group,
                      Workload& workload) {
  app.add_option(prefix + "sessions", workload.sessions, "How many sessions")
      ->check(Within(0, kMaxBenchSessions))
      ->group(group);
  app.add_option(prefix + "rate", workload.rate, "Appends a second in all; 0 for as many as fit")
      ->check(Within(0.0, 1e7))
      ->group(group);
  app.add_option(prefix + "tokens", workload.tokens, "Tokens in each append")
      ->check(Within<int64_t>(1, kMaxCount))
      ->group(group);
}

void AddBenchFlags(CLI::App& app, BenchArguments& bench) {
  app.add_option("--duration", bench.seconds, "Seconds of load")->check(Within(1e-3, kDaySeconds));
  app.add_option("--connections", bench.connections, "TCP connections")->check(Within(1, 512));
  AddWorkloadFlags(app, "--", "Decode", bench.decode);
  app.add_option("--sessions-per-message", bench.decode.sessions_per_message,
                 "Sessions that step together")
      ->check(Within(1, kMaxBenchSessions))
      ->group("Decode");
  AddWorkloadFlags(app, "--prefill-", "Prefill", bench.prefill);
}

absl::Status Run(const std::string& command, Flags flags) {
  Target& target = flags.target;
  target.policy.timeout = Milliseconds(flags.timeout_seconds);
  if (command == "status") return ShowStatus(target, Milliseconds(flags.wait_seconds));
  if (command == "append") return Append(target, flags.append);
  if (command == "rewind") return Rewind(target, flags.rewind);
  if (command == "export") return Export(target, flags.output);
  if (command == "import") return Import(target, flags.input);
  if (command == "close") return Close(target);
  if (command == "bench") return Bench(target, flags.bench);
  if (command == "sample")
    return WriteSample(target, flags.sample_tokens, flags.seed, flags.output);
  return Inspect(flags.input);
}

int Main(int argc, char** argv) {
  Flags flags;
  CLI::App app("A client of the Rondo server.", "rondo");
  app.set_version_flag("--version", RONDO_VERSION);
  app.option_defaults()->always_capture_default();
  app.require_subcommand(1);
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return absl::StrCat("rondo: INVALID_ARGUMENT: ", error.what(), " (see --help)\n");
  });

  const auto add_command = [&](const char* name, const char* help, bool needs_session) {
    CLI::App* command = app.add_subcommand(name, help);
    AddTargetFlags(*command, flags);
    command->get_option("--session")->required(needs_session);
    return command;
  };
  add_command("status", "Describe the server once it is ready, or a session", false)
      ->add_option("--wait", flags.wait_seconds, "Seconds to wait for the server")
      ->check(Within(0.0, kDaySeconds));
  AddAppendFlags(*add_command("append", "Append tokens to a session", true), flags.append);
  AddRewindFlags(*add_command("rewind", "Take back the last tokens of a draft", true),
                 flags.rewind);
  add_command("export", "Save a session's state and position", true)
      ->add_option("--output", flags.output, "The safetensors file to write")
      ->required();
  add_command("import", "Open a session from a saved state", true)
      ->add_option("--input", flags.input, "A safetensors file with the tensor `state`")
      ->required();
  add_command("close", "End a session", true);
  AddBenchFlags(*add_command("bench", "Measure throughput and latency", false), flags.bench);

  CLI::App* sample = add_command("sample", "Write random inputs for a model", false);
  sample->add_option("--output", flags.output, "The safetensors file to write")->required();
  sample->add_option("--tokens", flags.sample_tokens, "How many tokens")
      ->check(Within<int64_t>(1, kMaxCount));
  sample->add_option("--seed", flags.seed, "Selects the values");
  app.add_subcommand("inspect", "Summarise the tensors of a file")
      ->add_option("--input", flags.input, "A safetensors file")
      ->required();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const absl::Status status = Run(app.get_subcommands().front()->get_name(), flags);
  if (status.ok()) return 0;
  std::cerr << "rondo: " << status.code() << ": " << status.message() << "\n";
  return 1;
}

}  // namespace
}  // namespace rondo::command

int main(int argc, char** argv) { return rondo::command::Main(argc, argv); }
