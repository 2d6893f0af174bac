// What a launcher asks of the CUDA runtime. The linker sends its calls here, so no GPU is needed
// and no kernel runs.

#include <cuda_runtime.h>

#include <cstddef>
#include <set>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/attention/arguments.h"

namespace {

std::set<size_t> shared_limits;
std::set<size_t> shared_sizes;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names.
extern "C" cudaError_t __wrap_cudaFuncSetAttribute(const void* /*kernel*/,
                                                   cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) shared_limits.insert(value);
  return cudaSuccess;
}

extern "C" cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config,
                                                  const void* /*kernel*/, void** /*arguments*/) {
  shared_sizes.insert(config->dynamicSmemBytes);
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace rondo::cuda::attention {
namespace {

// Two models' lanes may launch the decode kernel at the same time. If one lowered the kernel's
// limit on shared memory, the other's launch could fail.
TEST(AttentionLaunch, DecodesLimitOnSharedMemoryIsTheSameForEveryBatch) {
  constexpr Gpu kH100 = {.compute_capability = 90, .multiprocessors = 132};
  DecodeArguments arguments{};
  arguments.layer.spec = {.query_heads = 16, .key_heads = 4, .head_dim = 128};
  arguments.rule = SplitRule::For(arguments.layer.spec, kH100);
  for (const int rows : {1, 2, 128}) {
    arguments.rows = {.dtype = DType::kBf16, .count = rows};
    ASSERT_EQ(LaunchDecode(arguments, kH100, {}), cudaSuccess);
  }
  ASSERT_THAT(shared_sizes, testing::SizeIs(2)) << "only a lone row's launch is padded";
  EXPECT_THAT(shared_limits, testing::ElementsAre(*shared_sizes.rbegin()));
}

}  // namespace
}  // namespace rondo::cuda::attention
