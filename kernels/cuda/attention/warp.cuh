// A warp's copies into shared memory and its products from there, for every GPU from sm_80 up.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/overlap.cuh"

namespace rondo::cuda::attention {

inline constexpr int kPortableSharedBytes = 99 * 1024;  // What a block may have on sm_86.
inline constexpr int kPieceChannels = 8;  // 16 bytes, the unit of cp.async and ldmatrix.

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Data that is read once should be the first to leave the L2 cache.
enum class Reads { kOnce, kOften };

// Starts to copy a piece, or if it is not wanted, to write zeros without reading it.
template <Reads How = Reads::kOften>
__device__ __forceinline__ void CopyPiece(void* to, const void* from, bool wanted) {
  const int bytes = wanted ? 16 : 0;
  if constexpr (How == Reads::kOnce) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(SharedAddress(to)),
        "l"(from), "r"(bytes), "l"(policy)
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
  }
}

__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the thread's last `Pending` commits.
template <int Pending>
__device__ __forceinline__ void WaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four 8 x 8 matrices. Each eight lanes give the addresses of one's rows.
template <bool Transpose = false>
__device__ __forceinline__ void LoadMatrices(uint32_t* pairs, const void* row) {
  // NOLINTNEXTLINE(bugprone-branch-clone): it does not read the instructions.
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

// sum (16 x 8) += a (16 x 16) * b (16 x 8).
template <typename Element>
__device__ __forceinline__ void Mma(float* sum, const uint32_t* a, const uint32_t* b) {
  // NOLINTNEXTLINE(bugprone-branch-clone): it does not read the instructions.
  if constexpr (std::is_same_v<Element, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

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

// LaunchKernel, with more shared memory than a kernel may have unasked.
template <typename... Parameters>
cudaError_t LaunchWithShared(void (*kernel)(Parameters...), int blocks, int threads,
                             size_t shared_bytes, Queue queue, const Parameters&... arguments) {
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  if (error != cudaSuccess) return error;
  return LaunchKernel(kernel,
                      {.grid = dim3(blocks),
                       .block = dim3(threads),
                       .shared_bytes = shared_bytes,
                       .stream = queue.stream,
                       .overlaps = queue.overlaps},
                      arguments...);
}

}  // namespace rondo::cuda::attention
