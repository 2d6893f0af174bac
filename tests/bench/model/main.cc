// Times a language model at the Backend interface. Unlike models.py it leaves out gRPC and the
// scheduler, and takes seconds, not minutes.
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "server/backend/cuda/cuda_backend.h"
#include "tests/bench/model/kernel_trace.h"
#include "tests/bench/model/random_network.h"
#include "tests/bench/model/sessions.h"
#include "tests/model/random_quantized.h"

namespace rondo::bench {
namespace {

struct ModelFlags {
  std::filesystem::path shape;
  std::vector<std::string> cases;
  std::string quantize;
  int runs = 3;
  int checkpoints = 0;
  bool profile = false;
  bool any_bits = false;
};

struct StepTimes {
  absl::Duration whole;
  absl::Duration kernels;
};

// The best of some runs. A decode's is the mean over a journal's cycle, since its steps differ.
absl::StatusOr<StepTimes> TimeSteps(const ModelCase& c, int runs, Sessions& sessions) {
  const int steps = c.phase == Phase::kDecode ? kJournalSteps : 1;
  std::vector<StepTimes> times(runs);
  // A long prefill warms itself up.
  if (c.tokens <= Sessions::kBatchTokens) {
    ABSL_RETURN_IF_ERROR(sessions.Step().status());
  }
  for (StepTimes& run : times) {
    const absl::Time start = absl::Now();
    for (int step = 0; step < steps; ++step) {
      ABSL_ASSIGN_OR_RETURN(const absl::Duration kernels, sessions.Step());
      run.kernels += kernels / steps;
    }
    run.whole = (absl::Now() - start) / steps;
  }
  return std::ranges::min(times, {}, &StepTimes::whole);
}

absl::Status RunCases(const ModelFlags& flags, const Program& program) {
  BackendOptions options = {.programs = {program},
                            .lanes = 1,
                            .max_batch_runs = 1,
                            .max_batch_tokens = Sessions::kBatchTokens};
  std::vector<ModelCase> cases;
  for (const std::string& text : flags.cases) {
    ABSL_ASSIGN_OR_RETURN(ModelCase c, ModelCase::Parse(text));
    c.checkpoints = flags.checkpoints;
    if (c.mtp && !NetworkOf(program)->mtp) {
      return absl::InvalidArgumentError(
          absl::StrFormat("'%s' needs a shape with mtp_num_hidden_layers", text));
    }
    options.pool_bytes = std::max(options.pool_bytes, Sessions::PoolBytes(c, program));
    options.staging_bytes = std::max(options.staging_bytes, Sessions::StagingBytes(c));
    options.max_batch_runs = std::max(options.max_batch_runs, c.sessions);
    cases.push_back(c);
  }
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend, MakeCudaBackend(0, options));

  const std::string shape = (flags.shape / "").parent_path().filename();
  for (size_t i = 0; i < cases.size(); ++i) {
    Sessions sessions(cases[i], program, *backend);
    ABSL_RETURN_IF_ERROR(sessions.Prepare());
    ABSL_ASSIGN_OR_RETURN(const StepTimes times, TimeSteps(cases[i], flags.runs, sessions));
    absl::PrintF("%s %s\t%.3f\t%.3f\n", shape, flags.cases[i],
                 absl::ToDoubleMilliseconds(times.whole),
                 absl::ToDoubleMilliseconds(times.kernels));
    if (flags.profile) {
      ABSL_RETURN_IF_ERROR(PrintKernelTimes([&] { return sessions.Step().status(); }));
    }
    std::fflush(stdout);
  }
  return absl::OkStatus();
}

absl::Status RunShape(const ModelFlags& flags) {
  ABSL_ASSIGN_OR_RETURN(Network network,
                        RandomNetwork(flags.shape / "config.json", flags.quantize));
  network.same_bits = !flags.any_bits;
  absl::PrintF("case\tms\tkernels_ms\n");
  return RunCases(flags, std::make_shared<const Network>(std::move(network)));
}

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) {
  rondo::bench::ModelFlags flags;
  CLI::App app("Times a language model with random weights on GPU 0, without the server.");
  app.add_option("shape", flags.shape, "A folder with a config.json")->required();
  app.add_option("cases", flags.cases,
                 "'decode SESSIONSxCONTEXT[+TOKENS] [WAY]' or 'prefill SESSIONSx[CONTEXT+]TOKENS'")
      ->required();
  app.add_option("--runs", flags.runs, "Report the best of this many")->check(CLI::Range(1, 7));
  app.add_option("--checkpoints", flags.checkpoints, "So many in each slice of a prefill")
      ->check(CLI::Range(0, 128));
  app.add_option("--quantize", flags.quantize, "As rondo-random-checkpoint does")
      ->check(CLI::IsMember(rondo::test::UsualQuantizations()));
  app.add_flag("--profile", flags.profile, "Also print the time of each kernel of a step");
  app.add_flag("--no-same-bits", flags.any_bits, "As with \"same_bits\": false");
  CLI11_PARSE(app, argc, argv);

  const absl::Status status = rondo::bench::RunShape(flags);
  if (!status.ok()) absl::FPrintF(stderr, "rondo-model-bench: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
