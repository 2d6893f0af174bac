// The boundary between the chunk scan's host code and its kernels, which one file for each family
// instantiates.
#pragma once

#include <cuda.h>

#include "kernels/cuda/launch.h"

namespace rondo::cuda::chunk {

inline constexpr int kMaxKeyDim = 128;
inline constexpr int kBandRows = 64;

constexpr int MaxKeyDimOf(Family family) {
  return ErasesAndAdds(family) ? kMaxKeyDim / 2 : kMaxKeyDim;
}

// Whether a layer takes the kernels for keys of any width. There, narrow keys arrive padded with
// zeros, and the state's columns past them are never stored. Keys of kMaxKeyDim are a few percent
// quicker without that.
constexpr bool PadsKeys(const OperatorSpec& spec) {
  return HasLowRankUpdate(spec.family) || spec.key_dim < kMaxKeyDim;
}

// What a kernel knows of its layer at compile time. See trapezoid.cuh for `Rank`.
template <Family F, bool Padded, int Rank = 1>
struct Layer {
  static constexpr Family kFamily = F;
  static constexpr bool kDelta = HasDeltaRule(F);
  static constexpr bool kErases = ErasesAndAdds(F);
  static constexpr bool kTrapezoid = IsTrapezoidal(F);
  static constexpr bool kLowRank = HasLowRankUpdate(F);
  static constexpr bool kChannelDecay = HasChannelDecay(F);
  static constexpr bool kPadded = Padded;
  static constexpr int kKeyPanels = MaxKeyDimOf(F) / kBandRows;
  static constexpr int kRank = Rank;
  static_assert(Padded || !kLowRank);
  static_assert(Rank == 1 || (Rank == kMaxMimoRank && kTrapezoid));

  // Also the pitch of the state.
  static constexpr int KeyDim(const OperatorSpec& spec) {
    return Padded ? spec.key_dim : kMaxKeyDim;
  }
};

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
template <typename L, Pass Kind, int Bands, int Heads = 1>
struct Traits : L {
  static constexpr bool kOutputs = Kind != Pass::kSummary;
  static constexpr bool kPrepares = Kind != Pass::kScanOnly;
  static constexpr bool kScans = Kind != Pass::kPrepareOnly;
  // And queries, from the records.
  static constexpr bool kReadsKeys = kPrepares || !L::kChannelDecay;
  static constexpr int kBands = Bands;
  static constexpr int kHeads = Heads;
  // These families' preparation is slower than their scan. A lone band, or a summary of `gdn`,
  // leaves the registers for a second preparing warpgroup, and the two take chunks in turn.
  static constexpr bool kSlowToPrepare = kPrepares && (L::kDelta || L::kLowRank);
  static constexpr int kPreparers =
      kSlowToPrepare && (Bands == 1 || (!kOutputs && !L::kChannelDecay)) ? 2 : 1;
  static constexpr bool kCramped = kPreparers + Bands == 4;  // A preparer has only 64 registers.
  static_assert(Heads == 1 || (Heads == Bands && L::kFamily == Family::kSsd && kOutputs));
  static_assert(!L::kLowRank || (Bands == 1 && kOutputs));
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
constexpr int SummaryRows(const OperatorSpec& spec) { return spec.value_dim + kMaxKeyDim; }

constexpr float* StartOf(const Batch& batch, int span) {
  return StateIn(batch.pool, batch.workspace) + span * batch.op.slot.rows * batch.op.slot.pitch;
}

constexpr float* SummaryOf(const Batch& batch, const Split& split, int span, int head) {
  const OperatorSpec& spec = batch.op.spec;
  return StartOf(batch, split.spans) +
         int64_t{span * spec.value_heads + head} * SummaryRows(spec) * batch.op.slot.pitch;
}

// The chunks of every segment that kPrepareOnly and kScanOnly cover: as many as the workspace
// holds.
struct Window {
  int first_chunk;
  int chunks;
  int preparers;  // Blocks that take the chunks of one head of one segment in turn.
};

// The inputs, in boxes of one chunk and 64 columns.
struct Maps {
  CUtensorMap records;  // [token, 16-bit element].
  // [token, rank, head, channel], if PadsKeys, for the inputs that go by key channel.
  CUtensorMap queries;
  CUtensorMap keys;
  CUtensorMap gates;
  CUtensorMap rates;
};

struct Arguments {
  Maps maps;
  Batch batch;
  Split split;
  Window window;
};

// `pass` is kScan or kSummary. The kernels of `ssd` also run `simple_gla`.
template <Family F>
cudaError_t LaunchFamily(const Arguments& arguments, Pass pass, cudaStream_t stream);

cudaError_t LaunchChain(const Batch& batch, const Split& split, cudaStream_t stream);

}  // namespace rondo::cuda::chunk
