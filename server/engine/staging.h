#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>

#include "server/core/payload.h"
#include "server/core/state/range_allocator.h"

namespace rondo {

// Lends out parts of the back end's staging memory. Thread-safe; it must outlive its leases.
class Staging {
 public:
  explicit Staging(std::span<std::byte> memory);

  // Aligned for the back end, or null if there is no room now. It never waits for room.
  Lease Allocate(int64_t bytes);

  int64_t used_bytes() const;

 private:
  std::byte* const base_;
  mutable std::mutex mutex_;
  RangeAllocator ranges_;
};

}  // namespace rondo
