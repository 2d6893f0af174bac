// For tests that launch kernels themselves. They have called NeedGpu.
#pragma once

#include <cstddef>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cuda/launch.h"
#include "server/backend/cuda/handles.h"

namespace rondo::test {

inline cuda::Gpu FirstGpu() {
  cudaDeviceProp properties = {};
  EXPECT_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
  return cuda::GpuOf(properties);
}

// A copy of a vector in the GPU's memory.
template <typename T>
class OnDevice {
 public:
  explicit OnDevice(const std::vector<T>& values)
      : array_(cuda::Upload<T>(values, "a test").value()), size_(values.size()) {}

  template <typename As = T>
  As* get() const {
    return reinterpret_cast<As*>(array_.get());
  }

  std::vector<T> Download() const {
    std::vector<T> values(size_);
    EXPECT_EQ(cudaMemcpy(values.data(), get(), size_ * sizeof(T), cudaMemcpyDeviceToHost),
              cudaSuccess);
    return values;
  }

 private:
  cuda::DeviceArray<T> array_;
  size_t size_;
};

}  // namespace rondo::test
