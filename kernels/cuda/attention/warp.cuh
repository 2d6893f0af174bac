// Attention's two products for a warp's 16 rows, for every GPU from sm_80 up.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/mma/warp.cuh"
#include "kernels/cuda/overlap.cuh"

namespace rondo::cuda::attention {

// Queries, keys or values in shared memory. The padding spreads a column over the banks.
template <typename Element, int Rows, int Dim>
struct alignas(16) PaddedTile {
  __device__ Element* At(int row, int channel) { return &elements[row][channel]; }

  // Starts to copy `count` dense rows of `dim` channels. The rest of the tile becomes zeros.
  template <int Threads, Reads How = Reads::kOften>
  __device__ __forceinline__ void Copy(const Element* from, int count, int dim) {
    constexpr int kPieces = Dim / kPieceChannels;
    const int first_row = threadIdx.x % Threads / kPieces;
    const int channel = threadIdx.x % kPieces * kPieceChannels;
    const int wanted = channel < dim ? count - first_row : 0;
    from += first_row * dim + channel;
#pragma unroll
    for (int row = 0; row < Rows; row += Threads / kPieces) {
      CopyPiece<How>(At(first_row + row, channel), from, row < wanted);
      from += Threads / kPieces * dim;
    }
  }

  Element elements[Rows][Dim + kPieceChannels];
};

// queries * keys^T.
template <typename Element, int Keys, int Dim>
__device__ __forceinline__ Accumulator<Keys> Score(PaddedTile<Element, kMmaRows, Dim>& queries,
                                                   PaddedTile<Element, Keys, Dim>& keys) {
  Accumulator<Keys> scores;
#pragma unroll
  for (int channel = 0; channel < Dim; channel += 16) {
    uint32_t a[4];
    LoadMatrices(a, queries.At(Lane() % 16, channel + Lane() / 16 * 8));
#pragma unroll
    for (int key = 0; key < Keys; key += 16) {
      uint32_t b[4];
      LoadMatrices(b, keys.At(key + Lane() / 16 * 8 + Lane() % 8, channel + Lane() / 8 % 2 * 8));
      Mma<Element>(&scores.values[key / 2], a, b);
      Mma<Element>(&scores.values[key / 2 + 4], a, b + 2);
    }
  }
  return scores;
}

// out += weights * values.
template <typename Element, int Keys, int Dim>
__device__ __forceinline__ void AddValues(Accumulator<Dim>& out, const Operand<Keys>& weights,
                                          PaddedTile<Element, Keys, Dim>& values) {
#pragma unroll
  for (int key = 0; key < Keys; key += 16) {
#pragma unroll
    for (int channel = 0; channel < Dim; channel += 16) {
      uint32_t b[4];
      LoadMatrices<true>(b, values.At(key + Lane() % 16, channel + Lane() / 16 * 8));
      Mma<Element>(&out.values[channel / 2], &weights.pairs[key / 4], b);
      Mma<Element>(&out.values[channel / 2 + 4], &weights.pairs[key / 4], b + 2);
    }
  }
}

// Calls launch<Dim>() with a layer's PaddedDim.
template <typename Launch>
cudaError_t WithDim(const Arguments& arguments, Launch launch) {
  const int dim = PaddedDim(arguments.layer.spec.head_dim);
  if (dim == 64) return launch.template operator()<64>();
  return dim == 128 ? launch.template operator()<128>() : launch.template operator()<256>();
}

}  // namespace rondo::cuda::attention
