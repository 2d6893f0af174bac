#include "server/backend/staging.h"

#include <algorithm>
#include <iterator>
#include <optional>

#include "server/backend/backend.h"

namespace rondo {

Staging::Staging(std::span<std::byte> memory)
    : base_(memory.data()), ranges_(std::ssize(memory), kStagingAlignment) {}

Lease Staging::Allocate(int64_t bytes) {
  const int64_t size = std::max<int64_t>(bytes, 1);
  std::unique_lock lock(mutex_);
  const std::optional<int64_t> offset = ranges_.Allocate(size);
  lock.unlock();
  if (!offset) return nullptr;
  return {base_ + *offset, [this, size](const std::byte* data) {
            const std::lock_guard guard(mutex_);
            ranges_.Free(data - base_, size);
          }};
}

int64_t Staging::used_bytes() const {
  const std::lock_guard lock(mutex_);
  return ranges_.used();
}

}  // namespace rondo
