#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/backend/device_memory.h"

namespace rondo::cuda {

// `device` must be current. Mappings of clients' memory may outlive the returned object.
absl::StatusOr<std::unique_ptr<DeviceMemory>> MakeDeviceMemory(int device, int64_t staging_bytes);

}  // namespace rondo::cuda
