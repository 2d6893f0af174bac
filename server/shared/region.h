// Memory that a client on the same host shares with the server.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/backend/device_memory.h"

namespace rondo {

// Thread-safe. The client may change, shrink or leave the memory at any time, and the worst that
// comes of it is an error from Read or Write.
class Region {
 public:
  // Where the client says that it lies. Neither number is negative.
  struct Extent {
    std::string key;  // Of a POSIX shared memory object. Empty for CUDA.
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  static absl::StatusOr<std::shared_ptr<Region>> OpenSystem(Extent extent);

  // `memory` must outlive the region.
  static absl::StatusOr<std::shared_ptr<Region>> OpenCuda(DeviceMemory& memory,
                                                          std::string_view ipc_handle,
                                                          Extent extent);

  virtual ~Region() = default;

  const Extent& extent() const { return extent_; }

  // The same for any two regions of one shared memory object, or of one CUDA allocation.
  const std::string& memory_id() const { return memory_id_; }

  // Makes this region share one open handle with `twin`, which has the same memory_id. Call it
  // before other threads can see this region.
  virtual void ShareWith(const Region& /*twin*/) {}

  // Whether it is certain that no other process has the memory open or mapped. One thread at a
  // time.
  virtual bool IsAbandoned() const { return false; }

  // Null for system memory.
  virtual std::byte* on_device() const = 0;

  // The range must lie within the region.
  virtual absl::Status Read(int64_t offset, std::span<std::byte> to) const = 0;
  virtual absl::Status Write(int64_t offset, std::span<const std::byte> from) const = 0;

 protected:
  Region(Extent extent, std::string memory_id)
      : extent_(std::move(extent)), memory_id_(std::move(memory_id)) {}

 private:
  const Extent extent_;
  const std::string memory_id_;
};

}  // namespace rondo
