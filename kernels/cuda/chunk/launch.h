// The boundary between the chunk scan's host code and its kernels, which one file for each family
// instantiates.
#pragma once

#include <cuda.h>

#include "kernels/cuda/launch.h"

namespace rondo::cuda::chunk {

inline constexpr int kMaxKeyDim = 128;
// A band is the rows of state that one warpgroup scans.
inline constexpr int kBandRows = 64;

constexpr int MaxKeyDimOf(Family family) {
  return ErasesAndAdds(family) ? kMaxKeyDim / 2 : kMaxKeyDim;
}

// Whether a layer takes the kernels for keys of any width, in which TMA pads narrow keys with zeros
// and the state's columns past them are never stored. The kernels for keys of exactly kMaxKeyDim
// are a few percent quicker.
constexpr bool PadsKeys(const OperatorSpec& spec) {
  return HasLowRankUpdate(spec.family) || spec.key_dim < kMaxKeyDim;
}

// What a kernel knows about its layer at compile time. See trapezoid.cuh for `Rank`.
template <Family F, bool Padded, int Rank = 1>
struct Layer {
  static constexpr Family kFamily = F;
  static constexpr bool kDelta = HasDeltaRule(F);
  static constexpr bool kErases = ErasesAndAdds(F);      // `rwkv7`.
  static constexpr bool kTrapezoid = IsTrapezoidal(F);   // `mamba3`.
  static constexpr bool kLowRank = HasLowRankUpdate(F);  // Either of those.
  static constexpr bool kChannelDecay = HasChannelDecay(F);
  static constexpr bool kPadded = Padded;
  static constexpr int kKeyPanels = MaxKeyDimOf(F) / kBandRows;
  static constexpr int kRank = Rank;
  static_assert(Padded || !kLowRank);
  static_assert(Rank == 1 || (Rank == kMaxMimoRank && kTrapezoid));

  // This is also the pitch of the state's rows.
  static constexpr int KeyDim(const OperatorSpec& spec) {
    return Padded ? spec.key_dim : kMaxKeyDim;
  }
};

enum class Pass {
  kScan,       // Raw inputs to outputs and final states.
  kGatedScan,  // kScan with a ScanNorm.
  kSummary,    // The summaries of a split segment's spans.
  // kScan in two launches that run side by side, with the same bits. The first hands prepared
  // chunks to the second through the workspace.
  kPrepareOnly,
  kScanOnly,
};

// One kernel. A block advances `Bands` bands of state, which belong to `Heads` value heads of one
// key head.
template <typename L, Pass Kind, int Bands, int Heads = 1>
struct Traits : L {
  static constexpr bool kOutputs = Kind != Pass::kSummary;
  static constexpr bool kPrepares = Kind != Pass::kScanOnly;
  static constexpr bool kScans = Kind != Pass::kPrepareOnly;
  static constexpr bool kGates = Kind == Pass::kGatedScan;
  // Whether keys and queries come from the records, and not from a handover.
  static constexpr bool kReadsKeys = kPrepares || !L::kChannelDecay;
  static constexpr int kBands = Bands;
  static constexpr int kHeads = Heads;
  // Whether preparing a chunk takes longer than scanning it. Where the registers allow, such a
  // kernel has two preparing warpgroups, which take alternate chunks.
  static constexpr bool kSlowToPrepare = kPrepares && (L::kDelta || L::kLowRank);
  static constexpr int kPreparers =
      kSlowToPrepare && (Bands == 1 || (!kOutputs && !L::kChannelDecay)) ? 2 : 1;
  // Preparation is the slowest step of `gdn`, so the loading warps find the queries' norms for it.
  static constexpr bool kLoadersNormalize = L::kFamily == Family::kGdn && kPrepares && kOutputs;
  // A block of five warpgroups leaves a preparing thread only 64 registers.
  static constexpr bool kFewRegisters = kPreparers + Bands == 4;
  static_assert(Heads == 1 || (Heads == Bands && L::kFamily == Family::kSsd && kOutputs));
  static_assert(!L::kLowRank || (Bands == 1 && kOutputs));
};

// Whether blocks take two bands of a head. Two share their preparation, but one is quicker if every
// band can have its own multiprocessor.
constexpr bool PairsBands(const OperatorSpec& spec, const Gpu& gpu, int64_t bands) {
  return bands > gpu.multiprocessors && spec.value_dim % (2 * kBandRows) == 0;
}

// See split.h. The workspace holds each span's starting state, and then each span's summary.
struct Split {
  int spans = 1;
  int span_tokens;  // The length of every span but the last.
};

// A head's summary is the value_dim rows of E, and then the kMaxKeyDim rows of M. The scan treats
// each as an ordinary row of state: those of E start from zero, and those of M start from the
// identity and see values of zero.
constexpr int SummaryRows(const OperatorSpec& spec) { return spec.value_dim + kMaxKeyDim; }

constexpr float* SpanStart(const Batch& batch, int span) {
  return StateIn(batch.pool, batch.workspace) + span * batch.op.slot.rows * batch.op.slot.pitch;
}

constexpr float* SummaryOf(const Batch& batch, const Split& split, int span, int head) {
  const OperatorSpec& spec = batch.op.spec;
  return SpanStart(batch, split.spans) +
         int64_t{span * spec.value_heads + head} * SummaryRows(spec) * batch.op.slot.pitch;
}

// The chunks of each segment that one pair of kPrepareOnly and kScanOnly launches covers: as many
// as the workspace holds.
struct ChunkRange {
  int first_chunk;
  int chunks;
  int preparers;  // The kPrepareOnly blocks that share each head of each segment.
};

// TMA descriptors, for boxes of one chunk and 64 columns.
struct Maps {
  CUtensorMap records;  // [token, 16-bit element].
  CUtensorMap outputs;  // The same, unless they are fp32.
  // [token, rank, head, channel]. These are set only if PadsKeys, for the inputs that have key_dim
  // channels.
  CUtensorMap queries;
  CUtensorMap keys;
  CUtensorMap gates;
  CUtensorMap rates;
};

struct Arguments {
  Maps maps;
  Batch batch;
  Split split;
  ChunkRange range;
  // The first band of this launch. It is positive only in the second launch of LaunchPairsOfHeads.
  int first_band = 0;
  ScanNorm norm;
};

// `pass` is kScan or kSummary. The kernels of `ssd` also run `simple_gla`.
template <Family F>
cudaError_t LaunchFamily(const Arguments& arguments, Pass pass, cudaStream_t stream);

// Finds each span's starting state from the summaries: see chain.cu.
cudaError_t LaunchChain(const Batch& batch, const Split& split, cudaStream_t stream);

}  // namespace rondo::cuda::chunk
