// Access to a GPU's memory, for clients that pass their tensors by CUDA IPC.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/dtype.h"
#include "kernels/operator.h"

namespace rondo {

// The range of an input within which no state can overflow. An append with a value outside it has
// its state checked: see Append::outsized. A gate has no such lower bound, since a very negative
// value only closes it.
struct OrdinaryRange {
  static constexpr OrdinaryRange Of(const InputTensor& input) {
    constexpr float kLargest = 1e6;
    const bool is_gate =
        input.role == Role::kGate || input.role == Role::kBeta || input.role == Role::kRate;
    return {.min = is_gate ? input.min : -kLargest, .max = kLargest};
  }

  float min;
  float max;
};

// The result of checking one token's values while they were packed.
struct PackedToken {
  const InputTensor* out_of_range = nullptr;  // A tensor that has such a value, if any does.
  bool outsized = false;
  uint64_t digest = 0;  // Of its values.
};

// Dense tensors to be turned into input records. All pointers are the device's.
struct Packing {
  struct Source {
    const InputTensor* tensor;
    const std::byte* data;  // Aligned to an element.
  };

  DType dtype;
  std::vector<Source> sources;
  int64_t tokens;
  std::byte* records;
  int64_t record_bytes;
};

// Thread-safe, and independent of the lanes. Each call returns when its work is done.
class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;

  // Part of another process's allocation, which stays valid here as long as the pointer lasts, even
  // if that process ends.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> Map(std::string_view ipc_handle,
                                                         int64_t offset, int64_t bytes) = 0;

  // Between the device and any host memory.
  virtual absl::Status Copy(std::byte* to, const std::byte* from, int64_t bytes) = 0;

  // BackendOptions::device_staging_bytes. The caller divides it up. A TokenRun of an operator or a
  // layer may have its input here, and its output in anything that was mapped.
  virtual std::span<std::byte> staging() const = 0;

  // The values checked are those written, whatever happens to the sources meanwhile.
  virtual absl::StatusOr<std::vector<PackedToken>> Pack(const Packing& packing) = 0;
};

}  // namespace rondo
