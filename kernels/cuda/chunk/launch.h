// The boundary between the chunk scan's host code and its kernels, which one file for each family
// instantiates.
#pragma once

#include <cuda.h>

#include "kernels/cuda/launch.h"

namespace rondo::cuda::chunk {

inline constexpr int kKeyDim = 128;
inline constexpr int kBandRows = 64;

// A block advances `Bands` bands of 64 rows of state. They belong to `Heads` value heads, which
// share one key head.
template <bool Delta, bool ChannelDecay, int Bands, int Heads = 1>
struct Traits {
  static constexpr bool kDelta = Delta;
  static constexpr bool kChannelDecay = ChannelDecay;
  static constexpr int kBands = Bands;
  static constexpr int kHeads = Heads;
  static_assert(Heads == 1 || (Heads == Bands && !Delta && !ChannelDecay));
};

struct Arguments {
  CUtensorMap records;  // [token, 16-bit element], in boxes of a panel.
  Batch batch;
};

template <typename T>
cudaError_t Launch(const Arguments& arguments, cudaStream_t stream);

}  // namespace rondo::cuda::chunk
