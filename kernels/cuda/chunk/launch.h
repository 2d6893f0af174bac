// The boundary between the chunk scan's host code and its kernels, which one file for each family
// instantiates.
#pragma once

#include <cuda.h>

#include "kernels/cuda/launch.h"

namespace rondo::cuda::chunk {

inline constexpr int kKeyDim = 128;
inline constexpr int kBandRows = 64;

enum class Pass {
  kScan,     // Raw inputs to outputs and final states.
  kSummary,  // The summaries of a split segment's spans.
  // kScan in two launches that run side by side, with the same bits. The first hands prepared
  // chunks to the second through the workspace.
  kPrepareOnly,
  kScanOnly,
};

// A block advances `Bands` bands of 64 rows of state. They belong to `Heads` value heads, which
// share one key head.
template <bool Delta, bool ChannelDecay, Pass Kind, int Bands, int Heads = 1>
struct Traits {
  static constexpr bool kDelta = Delta;
  static constexpr bool kChannelDecay = ChannelDecay;
  static constexpr bool kOutputs = Kind != Pass::kSummary;
  static constexpr bool kPrepares = Kind != Pass::kScanOnly;
  static constexpr bool kScans = Kind != Pass::kPrepareOnly;
  static constexpr bool kReadsKeys = kPrepares || !ChannelDecay;  // And queries, from the records.
  static constexpr int kBands = Bands;
  static constexpr int kHeads = Heads;
  // The delta rule's preparation is slower than its scan. A lone band, or a summary of `gdn`,
  // leaves the registers for a second preparing warpgroup, and the two take chunks in turn.
  static constexpr int kPreparers =
      Delta && kPrepares && (Bands == 1 || (!kOutputs && !ChannelDecay)) ? 2 : 1;
  static constexpr bool kCramped = kPreparers + Bands == 4;  // A preparer has only 64 registers.
  static_assert(Heads == 1 || (Heads == Bands && !Delta && !ChannelDecay && kOutputs));
};

// Two bands in a block share its preparation, but alone a band is quicker.
constexpr bool PairsBands(const OperatorSpec& spec, const Gpu& gpu, int64_t bands) {
  return bands > gpu.multiprocessors && spec.value_dim % (2 * kBandRows) == 0;
}

// See split.h. The workspace holds each span's starting state, and then each span's summary.
struct Split {
  int spans = 1;
  int span_tokens;  // Of all but the last.
};

// A head's summary is E above M. Each row of it is an ordinary row of state: those of E start from
// zero, and those of M start from the identity and see values of zero.
constexpr int SummaryRows(const OperatorSpec& spec) { return spec.value_dim + kKeyDim; }

constexpr float* StartOf(const Batch& batch, int span) {
  return StateIn(batch.pool, batch.workspace) + span * batch.op.slot.rows * kKeyDim;
}

constexpr float* SummaryOf(const Batch& batch, const Split& split, int span, int head) {
  const OperatorSpec& spec = batch.op.spec;
  return StartOf(batch, split.spans) +
         int64_t{span * spec.value_heads + head} * SummaryRows(spec) * kKeyDim;
}

// The chunks of every segment that kPrepareOnly and kScanOnly cover: as many as the workspace
// holds.
struct Window {
  int first_chunk;
  int chunks;
  int preparers;  // Blocks that take the chunks of one head of one segment in turn.
};

struct Arguments {
  CUtensorMap records;  // [token, 16-bit element], in boxes of a panel.
  Batch batch;
  Split split;
  Window window;
};

// `pass` is kScan or kSummary.
template <bool Delta, bool ChannelDecay>
cudaError_t LaunchFamily(const Arguments& arguments, Pass pass, cudaStream_t stream);

cudaError_t LaunchChain(const Batch& batch, const Split& split, cudaStream_t stream);

}  // namespace rondo::cuda::chunk
