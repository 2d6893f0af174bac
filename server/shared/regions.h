#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "server/backend/device_memory.h"
#include "server/backend/staging.h"
#include "server/base/refusal.h"
#include "server/shared/region.h"

namespace rondo {

// The regions that clients have registered, under names that each identity has to itself.
// Thread-safe. A region that is in use outlasts its name.
class Regions {
 public:
  // The most regions that one identity may register, since each may hold a file descriptor.
  static constexpr size_t kMaxOfIdentity = 64;

  using Named = std::map<std::string, std::shared_ptr<const Region>, std::less<>>;

  struct Request {
    std::string_view name;
    std::optional<std::string_view> key;  // Of system memory. Without it, the region is CUDA's.
    std::string_view ipc_handle;
    uint64_t offset = 0;
    uint64_t bytes = 0;
  };

  // `device` is null on a CPU, and must outlive everything that comes from here.
  Regions(bool enabled, DeviceMemory* device);

  // Replaces a region of the same name. Memory that one identity has registered is refused to
  // others.
  std::optional<Refusal> Register(std::string_view owner, const Request& request);

  // Call it once a second. It unregisters the system regions whose clients have gone, as far as
  // Region::IsAbandoned can tell. CUDA cannot tell that, so a region of its kind is unmapped once
  // it has gone unused for a few calls, which frees a dead client's memory. It is mapped again when
  // it is next needed, and unregistered if that fails.
  void ReleaseAbandoned();

  // An unknown name is no error.
  void Unregister(std::string_view owner, std::string_view name);

  std::optional<Refusal> Find(std::string_view owner, std::string_view name,
                              std::shared_ptr<const Region>& region);
  Named List(std::string_view owner);

  // These two require that a CUDA region has been registered.
  DeviceMemory& device() const { return *device_; }
  Staging& device_staging() { return device_staging_; }

 private:
  struct Entry {
    std::shared_ptr<const Region> region;  // Null while it is unmapped.
    Region::Extent extent;
    std::string memory_id;
    std::string ipc_handle;  // Empty for system memory.
    int idle_sweeps = 0;
  };
  using Entries = std::map<std::string, Entry, std::less<>>;

  std::optional<Refusal> CheckEnabled() const;
  // Both need the mutex. The first returns whether the region is still there.
  bool MapAgain(Entry& entry) const;
  void MapAllAgain(Entries& entries) const;

  const bool enabled_;
  DeviceMemory* const device_;
  Staging device_staging_;

  std::mutex mutex_;
  std::map<std::string, Entries, std::less<>> by_owner_;
};

}  // namespace rondo
