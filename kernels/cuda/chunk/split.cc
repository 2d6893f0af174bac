#include "kernels/cuda/chunk/split.h"

#include <algorithm>

#include "kernels/cuda/chunk/launch.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

using chunk::kBandRows;
using chunk::kMaxKeyDim;

// Microseconds that a block takes for a chunk, on an H100.
struct ChunkTimes {
  double one_band;
  double two_bands;
};

ChunkTimes ChunkTimesOf(Family family) {
  if (family == Family::kKda) return {6.3, 8.2};
  if (family == Family::kGdn) return {2.2, 2.9};
  if (family == Family::kGla) return {4.2, 5.0};
  return {1.1, 1.5};
}

constexpr double kSummaryShare = 0.75;    // A summary's time over a scan's.
constexpr double kBlockMicroseconds = 6;  // To load a state, fill the pipeline and store the state.
constexpr double kChainMicroseconds = 1.5;  // For each span.

double PassMicroseconds(const OperatorSpec& spec, const Gpu& gpu, int bands, double chunks) {
  const ChunkTimes times = ChunkTimesOf(spec.family);
  const bool paired = chunk::PairsBands(spec, gpu, bands);
  const int waves = CeilDiv(paired ? bands / 2 : bands, gpu.multiprocessors);
  return waves * (kBlockMicroseconds + chunks * (paired ? times.two_bands : times.one_band));
}

int BandsOf(const OperatorSpec& spec) { return spec.value_heads * spec.value_dim / kBandRows; }

double Microseconds(const OperatorSpec& spec, const Gpu& gpu, int chunks, int spans) {
  const int span_chunks = CeilDiv(chunks, spans);
  const double scan = PassMicroseconds(spec, gpu, spans * BandsOf(spec), span_chunks);

  const int summary_bands = (spans - 1) * spec.value_heads * chunk::SummaryRows(spec) / kBandRows;
  return PassMicroseconds(spec, gpu, summary_bands, kSummaryShare * span_chunks) +
         spans * kChainMicroseconds + scan;
}

}  // namespace

bool SplitsTime(const OperatorSpec& spec, const Gpu& gpu) {
  return HasChunkScan(spec, gpu) && !HasLowRankUpdate(spec.family) &&
         4 * BandsOf(spec) <= gpu.multiprocessors;
}

int ShortestSplit(const OperatorSpec& spec) {
  constexpr int kMinTokens = 2048;
  // Unsplit, `kda` prepares its chunks on idle multiprocessors (LaunchPreparingAhead). The more
  // heads it has, the longer a segment must be before a split beats that.
  return spec.family == Family::kKda ? std::max(kMinTokens, 512 * BandsOf(spec)) : kMinTokens;
}

int MostSpans(const OperatorSpec& spec) {
  const int64_t rows = int64_t{spec.value_heads} * (spec.value_dim + chunk::SummaryRows(spec));
  return static_cast<int>(kWorkspaceBytes / (rows * kMaxKeyDim * SizeOf(DType::kFp32)));
}

int ChooseSpans(const OperatorSpec& spec, const Gpu& gpu, int tokens) {
  if (tokens < ShortestSplit(spec) || !SplitsTime(spec, gpu)) return 1;
  const int chunks = CeilDiv(tokens, kChunkTokens);
  int best = 2;
  double best_time = Microseconds(spec, gpu, chunks, best);
  for (int spans = 3; spans <= MostSpans(spec); ++spans) {
    const double time = Microseconds(spec, gpu, chunks, spans);
    if (time < best_time) {
      best = spans;
      best_time = time;
    }
  }
  return best;
}

}  // namespace rondo::cuda
