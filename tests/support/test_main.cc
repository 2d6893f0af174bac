#include "tests/support/test_main.h"

#include <iostream>
#include <string_view>

#include "gmock/gmock.h"

#ifdef RONDO_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace rondo::test {
namespace {

bool gpu_required = false;

// Empty if there is a GPU.
std::string WhyNoGpu() {
#ifdef RONDO_WITH_CUDA
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
#else
  return "built without CUDA";
#endif
}

}  // namespace

void NeedGpu() {
  const std::string why = WhyNoGpu();
  if (why.empty()) return;
  if (gpu_required) FAIL() << "--require-gpu, but there is no GPU: " << why;
  GTEST_SKIP() << "no GPU: " << why;
}

}  // namespace rondo::test

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  for (int i = 1; i < argc; ++i) {
    if (std::string_view(argv[i]) != "--require-gpu") {
      std::cerr << "unknown argument: " << argv[i] << '\n';
      return 2;
    }
    rondo::test::gpu_required = true;
  }
  return RUN_ALL_TESTS();
}
