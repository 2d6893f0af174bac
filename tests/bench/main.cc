// Times Rondo's kernels, after checking each case against the reference. docs/speed.md has the
// method.
#include <algorithm>
#include <cstdio>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "tests/bench/cases.h"
#include "tests/bench/negate.h"
#include "tests/bench/timer.h"
#include "tests/support/gpu_workload.h"

namespace rondo::bench {
namespace {

using cuda::Check;
using test::GpuWorkload;

// Copies of a batch take turns until they add up to this, so that none is found in the L2 cache.
constexpr int64_t kRotationBytes = 400 << 20;

struct Flags {
  std::vector<std::string> groups;
  std::string filter;
  double copy_rate = 0;
  bool skip_check = false;
};

// Bytes read and written in a microsecond.
absl::StatusOr<double> MeasureCopyRate() {
  constexpr int64_t kFloats = int64_t{1} << 29;
  ABSL_ASSIGN_OR_RETURN(const auto memory, cuda::AllocateDevice<float>(2 * kFloats, "a copy"));
  const auto copy = [&](cudaStream_t stream) {
    return Check(LaunchNegate(&memory[kFloats], &memory[0], kFloats, stream), "copy");
  };
  ABSL_ASSIGN_OR_RETURN(const double time, Microseconds(copy));
  return 2 * kFloats * sizeof(float) / time;
}

absl::StatusOr<double> TimeCase(const Case& c, bool check) {
  const int copies = static_cast<int>(std::min<int64_t>(200, kRotationBytes / LeastBytes(c) + 1));
  ABSL_ASSIGN_OR_RETURN(GpuWorkload workload,
                        GpuWorkload::Make({.op = test::RandomOperator(c.spec, 1),
                                           .lengths = c.lengths,
                                           .copies = copies,
                                           .draft = c.draft,
                                           .spans = c.spans}));
  const int cycle = PhaseOf(c.lengths.front()) == Phase::kDecode ? kJournalSteps : 1;
  if (check) {
    ABSL_RETURN_IF_ERROR(workload.Verify(2 * cycle - 1));
  }

  // A session's first journal cycle is short, so run one before timing a whole one.
  std::vector<GpuWorkload::Step> steps;
  const auto enqueue = [&](cudaStream_t stream) -> absl::Status {
    for (const GpuWorkload::Step& step : steps) ABSL_RETURN_IF_ERROR(workload.Launch(step, stream));
    return absl::OkStatus();
  };
  for (const bool timed : {false, true}) {
    steps.clear();
    for (int i = 0; i < cycle * copies; ++i) {
      ABSL_ASSIGN_OR_RETURN(GpuWorkload::Step step, workload.PlanStep(i % copies));
      steps.push_back(std::move(step));
    }
    if (timed) break;
    ABSL_RETURN_IF_ERROR(enqueue(nullptr));
    ABSL_RETURN_IF_ERROR(Check(cudaDeviceSynchronize(), "run a kernel"));
  }
  ABSL_ASSIGN_OR_RETURN(const double time, Microseconds(enqueue));
  return time / static_cast<double>(steps.size());
}

absl::Status Run(const Flags& flags) {
  double copy_rate = flags.copy_rate * 1e6;
  if (copy_rate == 0) {
    ABSL_ASSIGN_OR_RETURN(copy_rate, MeasureCopyRate());
    absl::PrintF("# copy %.2f TB/s\ncase\tpeer\tus\tfloor_us\tover_floor\n", copy_rate / 1e6);
  }
  for (const Case& c : AllCases()) {
    if (!flags.groups.empty() && std::ranges::count(flags.groups, c.group) == 0) continue;
    if (!absl::StrContains(c.name, flags.filter)) continue;
    ABSL_ASSIGN_OR_RETURN(const double time, TimeCase(c, !flags.skip_check), _ << c.name);
    const double floor = static_cast<double>(LeastBytes(c)) / copy_rate;
    absl::PrintF("%s\t%s\t%.1f\t%.1f\t%.2f\n", c.name, c.label, time, floor, time / floor);
    std::fflush(stdout);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) {
  std::set<std::string> groups;
  for (const rondo::bench::Case& c : rondo::bench::AllCases()) groups.insert(c.group);

  rondo::bench::Flags flags;
  CLI::App app("Times Rondo's kernels on GPU 0, and prints one tab-separated row a case.");
  app.add_option("groups", flags.groups, "Groups of cases; all by default")
      ->check(CLI::IsMember(groups));
  app.add_option("--filter", flags.filter, "Only cases whose name contains this");
  app.add_option("--copy-rate", flags.copy_rate,
                 "TB/s for the floors, measured elsewhere; prints no header")
      ->check(CLI::PositiveNumber);
  app.add_flag("--skip-check", flags.skip_check, "Do not compare results with the reference");
  CLI11_PARSE(app, argc, argv);

  const absl::Status status = rondo::bench::Run(flags);
  if (!status.ok()) absl::FPrintF(stderr, "rondo-bench: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
