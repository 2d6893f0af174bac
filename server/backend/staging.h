#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>

#include "server/base/range_allocator.h"

namespace rondo {

// Host memory that goes back to its owner when the last copy of the pointer is gone.
using Lease = std::shared_ptr<std::byte>;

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
