// The stages of kernels/transform.h, whose arithmetic is in kernels/transform_parts.h and shared
// with the CPU. A warp takes one part of one token, and computes in fp32.
#include <type_traits>
#include <variant>

#include "kernels/cuda/network/launch.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/team.cuh"
#include "kernels/round_up.h"
#include "kernels/transform_parts.h"

namespace rondo::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * WarpTeam::kSize;

// The dtype is a template argument because a branch on it would keep the loads from overlapping.
template <DType Type, typename Kind>
__global__ void __launch_bounds__(kThreads, 4)
    TransformParts(const __grid_constant__ Kind kind, const Rows rows, const float* residual,
                   const float* parameters) {
  AdmitSuccessor();
  const int parts = transform::NumParts(kind);
  const int task = blockIdx.x * kWarps + threadIdx.x / WarpTeam::kSize;
  AwaitPredecessor();
  if (task >= rows.count * parts) return;
  const int64_t row = task / parts;
  if constexpr (std::is_same_v<Kind, MemoryInputs>) residual += row * kind.predicted.count;
  transform::Part<WarpTeam>(Type, rows.At(row, 0), residual, parameters, task % parts).Apply(kind);
}

}  // namespace

cudaError_t LaunchTransform(const Rows& rows, const float* residual, const Transform::Kind& kind,
                            const float* parameters, Queue queue) {
  const auto launch = [&]<typename Kind>(const Kind& which) {
    auto* kernel = TransformParts<DType::kFp32, Kind>;
    if (rows.dtype == DType::kBf16) kernel = TransformParts<DType::kBf16, Kind>;
    if (rows.dtype == DType::kFp16) kernel = TransformParts<DType::kFp16, Kind>;
    return LaunchKernel(kernel,
                        {.grid = dim3(CeilDiv(rows.count * transform::NumParts(which), kWarps)),
                         .block = kThreads,
                         .stream = queue.stream,
                         .overlaps = queue.overlaps},
                        which, rows, residual, parameters);
  };
  return std::visit(launch, kind);
}

}  // namespace rondo::cuda
