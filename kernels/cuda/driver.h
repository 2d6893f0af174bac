#pragma once

#include <cuda_runtime_api.h>

namespace rondo::cuda {

// Returns a driver API function with its CUDA 12.0 signature, or null. Finding it through the
// runtime lets the program load on a machine that has no driver.
template <typename Function>
Function FindInDriver(const char* name) {
  void* function = nullptr;
  const cudaError_t error =
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return error == cudaSuccess ? reinterpret_cast<Function>(function) : nullptr;
}

}  // namespace rondo::cuda
