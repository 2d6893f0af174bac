// The `rondo` command: flags, and the report of a failure. docs/command.md is its manual.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/command/bench.h"
#include "client/command/commands.h"
#include "client/command/terminal.h"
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
  bool quiet = false;
  Input input;
  std::filesystem::path output;
  AppendArguments append;
  GenerateArguments generate;
  BenchArguments bench;
  std::string child;
  bool keep = true;
  int64_t tokens = 1;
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

std::string CheckUtf8(const std::string& text) {
  return utf8_range::IsStructurallyValid(text) ? "" : "must be UTF-8";
}

std::string CheckSessionId(const std::string& id) {
  return id.empty() ? "must not be empty" : CheckUtf8(id);
}

void AddTargetFlags(CLI::App& app, Flags& flags) {
  app.add_option("--server", flags.target.server, "The server's gRPC address")
      ->type_name("HOST:PORT");
  app.add_option("--model", flags.target.model, "Needed if the server has several")
      ->check(CheckUtf8);
  app.add_option("--session", flags.target.session, "The session's id")->check(CheckSessionId);
  app.add_option("--timeout", flags.timeout_seconds, "Seconds for each call, with its retries")
      ->check(Within(1e-3, kDaySeconds));

  client::Credentials& credentials = flags.target.credentials;
  for (CLI::Option* option :
       {app.add_flag("--tls", credentials.tls, "Use TLS, trusting the system's roots"),
        app.add_option("--tls-ca", credentials.ca_file, "Use TLS, trusting this PEM file"),
        app.add_option("--tls-cert", credentials.certificate_file, "Yours, for mutual TLS"),
        app.add_option("--tls-key", credentials.key_file, "Its private key"),
        app.add_option("--token-file", credentials.token_file, "In place of $RONDO_TOKEN")}) {
    option->group("Access");
  }
}

void AddPositionFlag(CLI::App& app, Target& target) {
  app.add_option("--position", target.position, "Fail unless the session is at this position")
      ->check(Within<int64_t>(0, kMaxCount));
}

// CLI11's own lists would take an empty text for the id 0, and "010" for 8.
CLI::Option* AddIdsFlag(CLI::App& app, const std::string& name, auto& ids, const char* help) {
  const auto parse = [name, &ids](const std::string& text) {
    std::vector<int32_t> parsed;
    for (const std::string_view id : absl::StrSplit(text, ',')) {
      if (!text.empty() && !absl::SimpleAtoi(id, &parsed.emplace_back())) {
        throw CLI::ValidationError(name, absl::StrCat("'", id, "' is not a token id"));
      }
    }
    ids = parsed;
  };
  return app.add_option_function<std::string>(name, parse, help)->type_name("ID,...");
}

// A flag that may be repeated. CLI11's own lists would split a text such as "[1, 2]".
CLI::Option* AddTextsFlag(CLI::App& app, const std::string& name,
                          const std::function<void(const std::string&)>& add, const char* help) {
  return app.add_option_function<std::string>(name, add, help)
      ->trigger_on_parse()
      ->check(CheckUtf8);
}

void AddInputFlags(CLI::App& app, Flags& flags) {
  CLI::Option* const file =
      app.add_option("--input", flags.input.file, "A safetensors file of the model's inputs");
  AddIdsFlag(app, "--token-ids", flags.input.token_ids, "A language model's input")->excludes(file);
  AddPositionFlag(app, flags.target);
  app.add_flag("--reopen", flags.target.reopen, "If the session is gone, start it from zeros");
}

void AddAppendFlags(CLI::App& app, Flags& flags) {
  static const std::map<std::string, client::Readout> readouts = {
      {"logits", client::Readout::kLogits},
      {"log_probabilities", client::Readout::kLogProbabilities},
      {"hidden", client::Readout::kHidden}};
  AppendArguments& append = flags.append;
  AddInputFlags(app, flags);
  CLI::Option* const output =
      app.add_option("--output", append.output, "Where to write the outputs");
  app.add_option_function<std::string>(
         "--readout", [&](const std::string& name) { append.readout = readouts.at(name); },
         "What a language model writes; logits by default")
      ->check(CLI::IsMember(readouts))
      ->needs(output);
  app.add_option("--split", append.split, "Send pieces of these lengths, the last one repeating")
      ->delimiter(',')
      ->default_str("")
      ->check(Within<int64_t>(1, kMaxCount));
  app.add_flag("--draft", append.draft, "Let `rewind` take these tokens back; at most 8");
}

void AddSamplingFlags(CLI::App& app, client::Sampling& sampling) {
  const auto add = [&](std::string_view name, auto& value, std::string_view help) {
    app.add_option("--" + absl::StrReplaceAll(name, {{"_", "-"}}), value, std::string(help))
        ->default_str("")
        ->group("Sampling (by default, as the checkpoint says)");
  };
  for (const client::SamplingOption& option : client::kSamplingOptions) {
    add(option.name, sampling.*option.member, option.help);
  }
  add("top_k", sampling.top_k, "Draw among this many likeliest tokens; 0 for all");
}

void AddBiasFlag(CLI::App& app, std::map<int32_t, float>& biases) {
  const auto parse = [&biases](const std::string& text) {
    for (const std::string_view item : absl::StrSplit(text, ',')) {
      const std::pair<std::string_view, std::string_view> parts =
          absl::StrSplit(item, absl::MaxSplits(':', 1));
      int32_t id = 0;
      if (!absl::SimpleAtoi(parts.first, &id) || !absl::SimpleAtof(parts.second, &biases[id])) {
        throw CLI::ValidationError("--logit-bias", absl::StrCat("'", item, "' is not ID:BIAS"));
      }
    }
  };
  app.add_option_function<std::string>("--logit-bias", parse, "Add these to the tokens' logits")
      ->type_name("ID:BIAS,...");
}

std::string ReadGrammarFile(const std::string& path) {
  constexpr size_t kMaxBytes = 256 << 10;
  std::string text(kMaxBytes + 1, '\0');
  std::ifstream file(path);
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (text.size() > kMaxBytes) throw CLI::ValidationError(path, "has more than 256 KiB");
  if (!file.eof()) throw CLI::ValidationError(path, "cannot be read");
  if (const std::string problem = CheckUtf8(text); !problem.empty()) {
    throw CLI::ValidationError(path, problem);
  }
  return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));  // A byte-order mark.
}

void AddGrammarFlags(CLI::App& app, std::optional<client::Grammar>& result) {
  using Kind = client::Grammar::Kind;
  const auto grammar = [&result]() -> client::Grammar& {
    return result ? *result : result.emplace();
  };
  const auto add_text = [&](const char* name, Kind kind, const char* help) {
    const auto set = [=](const std::string& value) {
      grammar().kind = kind;
      grammar().text = kind == Kind::kRegex ? value : ReadGrammarFile(value);
    };
    CLI::Option* const option = app.add_option_function<std::string>(name, set, help);
    return kind == Kind::kRegex ? option->check(CheckUtf8) : option->type_name("FILE");
  };
  const auto add_choice = [=](const std::string& option) {
    grammar().kind = Kind::kChoice;
    grammar().options.push_back(option);
  };
  const std::vector<CLI::Option*> kinds = {
      add_text("--json-schema", Kind::kJsonSchema, "Draw JSON that fits this schema"),
      add_text("--regex", Kind::kRegex, "Draw text that this matches whole"),
      add_text("--ebnf", Kind::kEbnf, "Draw text in this grammar"),
      add_text("--structural-tag", Kind::kStructuralTag, "Draw text under this structural tag"),
      app.add_flag_callback(
          "--json-object", [=] { grammar().kind = Kind::kJsonObject; }, "Draw any JSON object"),
      AddTextsFlag(app, "--choice", add_choice, "Draw one of these texts; repeat it for each")};
  const std::string group = "Grammar (at most one)";
  for (CLI::Option* const kind : kinds) kind->group(group);
  app.add_option_function<std::string>(
         "--grammar-after", [=](const std::string& text) { grammar().after = text; },
         "Start the grammar only after this text, such as '</think>'")
      ->check(CheckUtf8)
      ->group(group);
  app.callback([kinds, &result] {
    const auto given = std::ranges::count_if(kinds, [](auto* kind) { return !kind->empty(); });
    if (result && given != 1) {
      throw CLI::ValidationError(
          absl::StrCat("a grammar has one kind, and ", given, " were given"));
    }
  });
}

void AddGenerateFlags(CLI::App& app, Flags& flags) {
  GenerateArguments& generate = flags.generate;
  AddInputFlags(app, flags);
  app.add_option("--max-tokens", generate.max_tokens, "Stop after this many")
      ->check(Within<int64_t>(1, kMaxCount));
  AddSamplingFlags(app, generate.sampling);
  app.add_option("--seed", generate.sampling.seed, "Selects the draws")->default_str("random");
  AddIdsFlag(app, "--stop-ids", generate.stop_token_ids, "Stop after any of these");
  app.add_flag("--stop-at-end,!--ignore-eos", generate.stop_at_end,
               "Stop after the model's end-of-text token, as by default, or draw on");
  client::Controls& controls = generate.controls;
  AddTextsFlag(
      app, "--stop", [&](const std::string& text) { controls.stop_strings.push_back(text); },
      "Stop after the token that completes this text; repeat it for several");
  app.add_option("--min-tokens", controls.min_tokens, "Draw at least this many");
  AddBiasFlag(app, controls.logit_bias);
  app.add_option("--top-tokens", controls.top_tokens,
                 "Then print each token's log-probability, and this many of the likeliest");
  app.add_option("--prompt-top-tokens", controls.prompt_top_tokens,
                 "Likewise for the prompt's tokens; only without --session")
      ->default_str("");
  AddGrammarFlags(app, controls.grammar);
}

void AddRewindFlags(CLI::App& app, Flags& flags) {
  app.add_option("--tokens", flags.tokens, "How many to take back")
      ->required()
      ->default_str("")
      ->check(Within<int64_t>(0, kMaxCount));
  AddPositionFlag(app, flags.target);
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
  app.callback([&] {
    for (const char* name : {"--rate", "--prefill-rate", "--tokens", "--sessions-per-message"}) {
      bench.paced |= app.count(name) > 0;
    }
  });

  app.option_defaults()->group("Language models");
  app.add_option("--prompt-tokens", bench.prompt_tokens, "Of each session that generates")
      ->check(Within<int64_t>(1, kMaxCount));
  AddSamplingFlags(app, bench.sampling);
}

absl::Status Run(const std::string& command, Flags flags) {
  Target& target = flags.target;
  target.policy.timeout = Milliseconds(flags.timeout_seconds);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started.
  if (const char* token = std::getenv("RONDO_TOKEN")) target.credentials.token = token;

  if (command == "status") {
    return ShowStatus(target, Milliseconds(flags.wait_seconds), flags.quiet);
  }
  if (command == "sessions") return ListSessions(target);
  if (command == "append") return Append(target, flags.input, flags.append);
  if (command == "generate") return Generate(target, flags.input, flags.generate);
  if (command == "recall") return Recall(target);
  if (command == "rewind") return Rewind(target, flags.tokens);
  if (command == "fork") return Fork(target, flags.child);
  if (command == "save") return Save(target);
  if (command == "keep") return Keep(target, flags.keep);
  if (command == "export") return Export(target, flags.output);
  if (command == "import") return Import(target, flags.input.file);
  if (command == "close") return Close(target);
  if (command == "bench") return Bench(target, flags.bench);
  if (command == "sample") return WriteSample(target, flags.tokens, flags.seed, flags.output);
  return Inspect(flags.input.file);
}

int Main(int argc, char** argv) {
  Flags flags;
  CLI::App app("A client of the Rondo server.", "rondo");
  app.set_version_flag("--version", RONDO_VERSION);
  app.option_defaults()->always_capture_default();
  app.require_subcommand(1);
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return absl::StrCat("rondo: INVALID_ARGUMENT: ", Printable(error.what()), " (see --help)\n");
  });

  const auto add_command = [&](const char* name, const char* help, bool needs_session) {
    CLI::App* command = app.add_subcommand(name, help);
    AddTargetFlags(*command, flags);
    command->get_option("--session")->required(needs_session);
    return command;
  };
  CLI::App* show =
      add_command("status", "Describe the server once it is ready, or a session", false);
  show->add_option("--wait", flags.wait_seconds, "Seconds to wait for the server")
      ->check(Within(0.0, kDaySeconds));
  show->add_flag("--quiet", flags.quiet, "Ask only for its health, as the health port allows")
      ->excludes("--session", "--model");
  add_command("sessions", "List your sessions", false);
  AddAppendFlags(*add_command("append", "Append tokens to a session", true), flags);
  AddGenerateFlags(*add_command("generate", "Draw tokens from a language model", false), flags);
  add_command("recall", "Print the tokens of a session's latest generation", true);
  AddRewindFlags(*add_command("rewind", "Take back the last tokens of a draft", true), flags);

  CLI::App* fork = add_command("fork", "Open a session from a copy of another", true);
  fork->add_option("--to", flags.child, "The new session's id")->required()->check(CheckSessionId);
  AddPositionFlag(*fork, flags.target);
  add_command("save", "Make a session survive a crash of the server", true);
  add_command("keep", "Exempt a session from expiry", true)
      ->add_flag_callback("--off", [&] { flags.keep = false; }, "Let it expire again");
  add_command("export", "Write a snapshot of a session", true)
      ->add_option("--output", flags.output, "The safetensors file to write")
      ->required();
  add_command("import", "Open a session from a snapshot", true)
      ->add_option("--input", flags.input.file, "A snapshot, or a file of the state's tensors")
      ->required();
  add_command("close", "End a session", true);
  AddBenchFlags(*add_command("bench", "Measure throughput and latency", false), flags.bench);

  CLI::App* sample = add_command("sample", "Write random inputs for a model", false);
  sample->add_option("--output", flags.output, "The safetensors file to write")->required();
  sample->add_option("--tokens", flags.tokens, "How many tokens")
      ->check(Within<int64_t>(1, kMaxCount));
  sample->add_option("--seed", flags.seed, "Selects the values");
  app.add_subcommand("inspect", "Summarise the tensors of a file")
      ->add_option("--input", flags.input.file, "A safetensors file")
      ->required();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const absl::Status status = Run(app.get_subcommands().front()->get_name(), flags);
  if (status.ok()) return 0;
  Tell("%s: %s", absl::StatusCodeToString(status.code()), status.message());
  return 1;
}

}  // namespace
}  // namespace rondo::command

int main(int argc, char** argv) { return rondo::command::Main(argc, argv); }
