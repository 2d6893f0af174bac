// Times the attention kernels. docs/attention.md has the method, and attention_peer.py the peers.
#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "tests/bench/timer.h"
#include "tests/kernels/attention_rig.h"
#include "tests/support/tolerance.h"

namespace rondo::bench {
namespace {

using test::AttentionRig;
using test::AttentionShape;

struct NamedShape {
  std::string_view name;
  AttentionShape shape;
};

constexpr NamedShape kShapes[] = {
    {"qwen3.5-0.8b", {DType::kBf16, 8, 2, 256, 0, 64, /*norms=*/true, /*gate=*/true}},
    {"qwen3.5-9b", {DType::kBf16, 16, 4, 256, 0, 64, /*norms=*/true, /*gate=*/true}},
    {"granite-4.0-h-micro", {DType::kBf16, 32, 8, 64}},
    {"qwen3-8b", {DType::kBf16, 32, 8, 128, 0, 128, /*norms=*/true}},
};

// Each session gets `tokens` more after `context`.
struct Load {
  int sessions;
  int context;
  int tokens;
};

constexpr Load kDecodes[] = {{1, 1024, 1},  {1, 8192, 1},   {1, 65'536, 1},
                             {32, 1024, 1}, {128, 1024, 1}, {32, 8192, 1}};
constexpr Load kPrefills[] = {{1, 0, 128},       {4, 0, 2048},      {1, 16'000, 100},
                              {1, 32'768, 1024}, {1, 32'768, 2048}, {1, 32'768, 8192},
                              {1, 0, 65'536}};
constexpr int kSweepContexts[] = {1024, 4096, 16'384, 65'536, 262'144};
constexpr int kSweepSplits[] = {1, 2, 3, 4, 6, 9, 12, 16, 24, 33, 48, 66, 99, 132, 264};

struct Flags {
  std::vector<std::string> groups = {"decode", "prefill", "sweep"};
  std::string filter;
  bool skip_check = false;
  bool portable = false;
};

int64_t CacheBytes(const AttentionShape& shape, const Load& load) {
  return SizeOf(shape.dtype) * 2 * shape.key_heads * shape.head_dim * load.sessions *
         (load.context + load.tokens);
}

// Only the products of keys that a query sees.
double Operations(const AttentionShape& shape, const Load& load) {
  return 4.0 * shape.query_heads * shape.head_dim * load.sessions * load.tokens *
         (load.context + (load.tokens + 1) / 2.0);
}

// A rig with the load's contexts in its pages, and its batch uploaded.
class Workload {
 public:
  static absl::StatusOr<Workload> Make(const AttentionShape& shape, const Load& load,
                                       bool portable) {
    constexpr int kSliceTokens = 8192;
    const Phase phase = PhaseOf(load.tokens);
    // Layers take turns until they add up to this, so that decode finds none in the L2 cache.
    constexpr int64_t kRotationBytes = 400 << 20;
    const int layers = phase == Phase::kDecode
                           ? kRotationBytes / CacheBytes(shape, load) + 1
                           : std::clamp<int>(1e12 / Operations(shape, load), 1, 32);
    ABSL_ASSIGN_OR_RETURN(
        AttentionRig rig,
        AttentionRig::Make({.shape = shape,
                            .sessions = load.sessions,
                            .context = load.context + load.tokens,
                            .rows = std::max(kSliceTokens, load.sessions * load.tokens),
                            .layers = layers,
                            .portable = portable,
                            .unit_weights = true}));
    Workload workload(std::move(rig), layers);
    std::vector<AttentionRig::Run> runs;
    for (int session = 0; session < load.sessions; ++session) {
      for (int position = 0; position < load.context; position += kSliceTokens) {
        const int tokens = std::min(kSliceTokens, load.context - position);
        ABSL_RETURN_IF_ERROR(workload.rig_.Load({{{session, position, tokens, Phase::kPrefill}}}));
        ABSL_RETURN_IF_ERROR(workload.Launch(nullptr));
      }
      runs.push_back({session, load.context, load.tokens, phase});
    }
    ABSL_RETURN_IF_ERROR(workload.rig_.Load(runs));
    return workload;
  }

  // Compares the last token with the reference. It must come first, since queries are overwritten.
  absl::Status Verify(const AttentionShape& shape, const Load& load) {
    ABSL_RETURN_IF_ERROR(rig_.Launch(layers_ - 1, nullptr));
    ABSL_ASSIGN_OR_RETURN(const auto got, rig_.Outputs(load.sessions * load.tokens - 1, 1));
    const auto mismatch =
        test::FindMismatch(got, rig_.Expected(load.sessions - 1, load.context + load.tokens - 1, 1),
                           1, test::AttentionTolerance(shape.dtype));
    return mismatch ? absl::InternalError(*mismatch) : absl::OkStatus();
  }

  // Of one layer.
  absl::StatusOr<double> Time(int forced_splits = 0) {
    rig_.ForceSplits(forced_splits);
    ABSL_ASSIGN_OR_RETURN(const double time,
                          Microseconds([&](cudaStream_t stream) { return Launch(stream); }));
    return time / layers_;
  }

 private:
  Workload(AttentionRig rig, int layers) : rig_(std::move(rig)), layers_(layers) {}

  absl::Status Launch(cudaStream_t stream) const {
    for (int layer = 0; layer < layers_; ++layer) ABSL_RETURN_IF_ERROR(rig_.Launch(layer, stream));
    return absl::OkStatus();
  }

  AttentionRig rig_;
  int layers_;
};

absl::Status Measure(const Flags& flags, std::string_view group, const NamedShape& named,
                     const Load& load) {
  const auto& [model, shape] = named;
  const std::string name =
      absl::StrFormat("%s %s %dx%d+%d", model, group, load.sessions, load.context, load.tokens);
  if (std::ranges::count(flags.groups, group) == 0 || !absl::StrContains(name, flags.filter)) {
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(Workload workload, Workload::Make(shape, load, flags.portable), _ << name);
  if (!flags.skip_check) {
    ABSL_RETURN_IF_ERROR(workload.Verify(shape, load)) << name;
  }
  const auto report = [&](std::string_view peer, int forced_splits) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const double time, workload.Time(forced_splits), _ << name);
    absl::PrintF("%s\t%s\t%.1f\t%.2f\t%.0f\n", name, peer, time,
                 CacheBytes(shape, load) / time / 1e6, Operations(shape, load) / time / 1e6);
    std::fflush(stdout);
    return absl::OkStatus();
  };
  if (group == "sweep") {
    for (const int splits : kSweepSplits) {
      ABSL_RETURN_IF_ERROR(report(absl::StrFormat("splits<=%d", splits), splits));
    }
  }
  return report("rondo", 0);
}

absl::Status MeasureAll(const Flags& flags) {
  absl::PrintF("case\tpeer\tus\tTB/s\tTFLOP/s\n");
  for (const NamedShape& shape : kShapes) {
    for (const Load& load : kDecodes) ABSL_RETURN_IF_ERROR(Measure(flags, "decode", shape, load));
    for (const Load& load : kPrefills) ABSL_RETURN_IF_ERROR(Measure(flags, "prefill", shape, load));
    for (const int context : kSweepContexts) {
      ABSL_RETURN_IF_ERROR(Measure(flags, "sweep", shape, {1, context, 1}));
    }
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) {
  rondo::bench::Flags flags;
  CLI::App app("Times Rondo's attention on GPU 0, and prints one tab-separated row a case.");
  app.add_option("groups", flags.groups, "Groups of cases; all by default")
      ->check(CLI::IsMember(flags.groups));
  app.add_option("--filter", flags.filter, "Only cases whose name contains this");
  app.add_flag("--skip-check", flags.skip_check, "Do not compare results with the reference");
  app.add_flag("--portable", flags.portable, "Take the kernels of a GPU older than Hopper");
  CLI11_PARSE(app, argc, argv);

  const absl::Status status = rondo::bench::MeasureAll(flags);
  if (!status.ok()) absl::FPrintF(stderr, "rondo-attention-bench: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
