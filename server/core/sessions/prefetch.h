#pragma once

#include <cstddef>

#include "absl/base/optimization.h"
#include "absl/base/prefetch.h"

namespace rondo {

// Starts to bring all of an object into this core's cache, ready to be changed.
template <typename T>
void Prefetch(const T& object) {
  const auto* bytes = reinterpret_cast<const std::byte*>(&object);
  for (size_t offset = 0; offset < sizeof(T); offset += ABSL_CACHELINE_SIZE) {
    absl::PrefetchToLocalCacheForWrite(bytes + offset);
  }
  absl::PrefetchToLocalCacheForWrite(bytes + sizeof(T) - 1);
}

}  // namespace rondo
