#include "server/backend/cuda/cuda_memory.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/driver.h"
#include "kernels/cuda/launch.h"
#include "server/backend/cuda/handles.h"

namespace rondo::cuda {
namespace {

constexpr int64_t kTokensAtOnce = 1 << 16;

absl::StatusOr<int64_t> AllocationBytes(const void* base) {
  static const auto find = FindInDriver<PFN_cuMemGetAddressRange_v3020>("cuMemGetAddressRange");
  size_t bytes = 0;
  if (find == nullptr ||
      find(nullptr, &bytes, reinterpret_cast<CUdeviceptr>(base)) != CUDA_SUCCESS) {
    return absl::InternalError("cannot find the size of the allocation");
  }
  return bytes;
}

class CudaMemory final : public DeviceMemory {
 public:
  CudaMemory(int device, int64_t staging_bytes) : device_(device), staging_bytes_(staging_bytes) {}

  absl::Status Allocate() {
    ABSL_ASSIGN_OR_RETURN(stream_, MakeStream(Priority::kUrgent));
    ABSL_ASSIGN_OR_RETURN(staging_, AllocateDevice<std::byte>(staging_bytes_, "shared memory"));
    const int64_t findings = kTokensAtOnce * std::ssize(PackArguments{}.tensors);
    ABSL_ASSIGN_OR_RETURN(findings_,
                          AllocatePinned<PackArguments::Finding>(findings, "shared memory"));
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<std::byte>> Map(std::string_view ipc_handle, int64_t offset,
                                                 int64_t bytes) override {
    cudaIpcMemHandle_t handle;
    if (ipc_handle.size() != sizeof(handle)) {
      return absl::InvalidArgumentError(absl::StrCat("a CUDA IPC handle has ", sizeof(handle),
                                                     " bytes, not ", ipc_handle.size()));
    }
    std::memcpy(&handle, ipc_handle.data(), sizeof(handle));
    ABSL_RETURN_IF_ERROR(Select());
    void* base = nullptr;
    if (cudaIpcOpenMemHandle(&base, handle, cudaIpcMemLazyEnablePeerAccess) != cudaSuccess) {
      // Clears the error, or this thread's next launch would report it.
      return Check(cudaGetLastError(), "open the CUDA IPC handle");
    }
    const std::shared_ptr<void> mapping(base, [device = device_](void* mapped) {
      if (cudaSetDevice(device) == cudaSuccess) static_cast<void>(cudaIpcCloseMemHandle(mapped));
      static_cast<void>(cudaGetLastError());
    });
    ABSL_ASSIGN_OR_RETURN(const int64_t size, AllocationBytes(base));
    if (offset > size || bytes > size - offset) {
      return absl::InvalidArgumentError(
          absl::StrCat("the CUDA allocation has only ", size, " bytes"));
    }
    return std::shared_ptr<std::byte>(mapping, static_cast<std::byte*>(base) + offset);
  }

  absl::Status Copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    ABSL_RETURN_IF_ERROR(Select());
    ABSL_RETURN_IF_ERROR(
        Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread),
              "copy shared memory"));
    return Check(cudaStreamSynchronize(cudaStreamPerThread), "copy shared memory");
  }

  std::span<std::byte> staging() const override {
    return {staging_.get(), static_cast<size_t>(staging_bytes_)};
  }

  absl::StatusOr<std::vector<PackedToken>> Pack(const Packing& packing) override {
    ABSL_RETURN_IF_ERROR(Select());
    std::vector<PackedToken> packed(packing.tokens);
    const std::lock_guard lock(mutex_);
    for (int64_t first = 0; first < packing.tokens; first += kTokensAtOnce) {
      const int64_t tokens = std::min(kTokensAtOnce, packing.tokens - first);
      PackArguments arguments = {.dtype = packing.dtype,
                                 .tokens = static_cast<int>(tokens),
                                 .records = packing.records + first * packing.record_bytes,
                                 .record_bytes = packing.record_bytes,
                                 .findings = findings_.get()};
      for (const auto& [tensor, data] : packing.sources) {
        const auto elements = static_cast<int>(NumElements(tensor->shape));
        const OrdinaryRange ordinary = OrdinaryRange::Of(*tensor);
        arguments.tensors[arguments.num_tensors++] = {
            data + first * elements * SizeOf(packing.dtype),
            elements,
            tensor->offset,
            tensor->min,
            tensor->max,
            ordinary.min,
            ordinary.max};
      }
      ABSL_RETURN_IF_ERROR(Check(LaunchPack(arguments, stream_.get()), "read shared memory"));
      ABSL_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream_.get()), "read shared memory"));
      const PackArguments::Finding* found = findings_.get();
      for (PackedToken& token : std::span(packed).subspan(first, tokens)) {
        for (const Packing::Source& source : packing.sources) {
          if (found->out_of_range) token.out_of_range = source.tensor;
          token.outsized |= found->outsized;
          // The factor depends on the tensor's place in a record, and not on its place in the
          // message, which may list tensors in any order.
          token.digest += found->digest * (2 * static_cast<uint64_t>(source.tensor->offset) + 1);
          ++found;
        }
      }
    }
    return packed;
  }

 private:
  absl::Status Select() const { return Check(cudaSetDevice(device_), "select the GPU"); }

  const int device_;
  const int64_t staging_bytes_;
  DeviceArray<std::byte> staging_;

  std::mutex mutex_;
  Stream stream_;
  PinnedArray<PackArguments::Finding> findings_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<DeviceMemory>> MakeDeviceMemory(int device, int64_t staging_bytes) {
  auto memory = std::make_unique<CudaMemory>(device, staging_bytes);
  ABSL_RETURN_IF_ERROR(memory->Allocate());
  return memory;
}

}  // namespace rondo::cuda
