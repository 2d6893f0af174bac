// A warp's copies into shared memory and its products from there, for every GPU from sm_80 up.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/mma/fragments.cuh"

namespace rondo::cuda {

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

// Loads four 8 x 8 matrices (ldmatrix). Each group of eight lanes gives the addresses of one
// matrix's rows.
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

// sum (16 x 8) += a (16 x 8) * b (8 x 8), in tf32.
__device__ __forceinline__ void MmaTf32(float* sum, const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace rondo::cuda
