// Owners of CUDA's handles, and its errors as statuses.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"

namespace rondo::cuda {

// `action` completes "cannot ...".
absl::Status Check(cudaError_t error, std::string_view action);

// Errors are dropped: a release fails only after the device has failed, and a job reports that.
template <auto Release>
struct Releaser {
  void operator()(auto* handle) const { static_cast<void>(Release(handle)); }
};

template <typename T>
using DeviceArray = std::unique_ptr<T[], Releaser<cudaFree>>;
template <typename T>
using PinnedArray = std::unique_ptr<T[], Releaser<cudaFreeHost>>;
using Stream = std::unique_ptr<CUstream_st, Releaser<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Releaser<cudaEventDestroy>>;
using Graph = std::unique_ptr<CUgraphExec_st, Releaser<cudaGraphExecDestroy>>;

absl::StatusOr<void*> AllocateDeviceBytes(int64_t bytes, std::string_view purpose);
absl::StatusOr<void*> AllocatePinnedBytes(int64_t bytes, std::string_view purpose);

template <typename T>
absl::StatusOr<DeviceArray<T>> AllocateDevice(int64_t count, std::string_view purpose) {
  ABSL_ASSIGN_OR_RETURN(void* data, AllocateDeviceBytes(count * sizeof(T), purpose));
  return DeviceArray<T>(static_cast<T*>(data));
}

template <typename T>
absl::StatusOr<DeviceArray<T>> Upload(std::span<const T> values, std::string_view purpose) {
  ABSL_ASSIGN_OR_RETURN(DeviceArray<T> array, AllocateDevice<T>(values.size(), purpose));
  ABSL_RETURN_IF_ERROR(
      Check(cudaMemcpy(array.get(), values.data(), values.size_bytes(), cudaMemcpyHostToDevice),
            "copy to the GPU"));
  // The copy may still be under way, and our streams do not wait for the default one.
  ABSL_RETURN_IF_ERROR(Check(cudaStreamSynchronize(nullptr), "copy to the GPU"));
  return array;
}

// Host memory that kernels can also address.
template <typename T>
absl::StatusOr<PinnedArray<T>> AllocatePinned(int64_t count, std::string_view purpose) {
  ABSL_ASSIGN_OR_RETURN(void* data, AllocatePinnedBytes(count * sizeof(T), purpose));
  return PinnedArray<T>(static_cast<T*>(data));
}

// Blocks of a higher priority overtake those that have yet to start.
enum class Priority { kLow, kHigh, kUrgent };

absl::StatusOr<Stream> MakeStream(Priority priority);
absl::StatusOr<Event> MakeEvent();

// Records what `enqueue` puts on the stream, without running it.
absl::StatusOr<Graph> Capture(cudaStream_t stream,
                              absl::FunctionRef<absl::Status(cudaStream_t)> enqueue);

}  // namespace rondo::cuda
