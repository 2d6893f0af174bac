#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status_macros.h"
#include "kernels/cuda/launch.h"
#include "server/backend/cuda/handles.h"

namespace rondo::cuda {

// A list in pinned memory that the host fills for each job, and a copy of it at a fixed address on
// the device. The caller keeps within the capacity.
template <typename T>
class Mirror {
 public:
  absl::Status Allocate(int64_t capacity, std::string_view purpose) {
    ABSL_ASSIGN_OR_RETURN(host_, AllocatePinned<T>(capacity, purpose));
    ABSL_ASSIGN_OR_RETURN(device_, AllocateDevice<T>(capacity, purpose));
    return absl::OkStatus();
  }

  void Clear() { size_ = 0; }
  void Add(const T& item) { host_[size_++] = item; }
  void Add(std::span<const T> items) {
    for (const T& item : items) Add(item);
  }

  int size() const { return size_; }
  const T& operator[](int index) const { return host_[index]; }
  T* device() const { return device_.get(); }

  // Describes the copy to the device, which the caller enqueues.
  Transfer Upload() const { return {device_.get(), host_.get(), size_ * int64_t{sizeof(T)}}; }

 private:
  PinnedArray<T> host_;
  DeviceArray<T> device_;
  int size_ = 0;
};

}  // namespace rondo::cuda
