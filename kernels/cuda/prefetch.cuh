// Hints that bring global memory into a cache before it is needed. They never fault.
#pragma once

namespace rondo::cuda {

__device__ __forceinline__ void PrefetchToL1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// `count` elements, which start and end at multiples of 16 bytes. Only Hopper has the instruction.
template <typename Element>
__device__ __forceinline__ void PrefetchRangeToL2([[maybe_unused]] const Element* first,
                                                  [[maybe_unused]] int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first),
               "r"(count * int{sizeof(Element)}));
#endif
}

}  // namespace rondo::cuda
