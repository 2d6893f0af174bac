// Sizes that the tensor cores fix.
#pragma once

namespace rondo::cuda {

inline constexpr int kMmaRows = 16;  // The M of one warp's mma.
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpgroupThreads = 128;

// The bytes of a row in the layout of shared memory that wgmma and TMA share.
inline constexpr int kSwizzleBytes = 128;

}  // namespace rondo::cuda
