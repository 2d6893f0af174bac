#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "server/backend/cuda/handles.h"

namespace rondo::bench {

// The median time of the work that `enqueue` puts on a stream, replayed as a graph.
inline absl::StatusOr<double> Microseconds(absl::FunctionRef<absl::Status(cudaStream_t)> enqueue) {
  constexpr int kWarmUps = 3;
  constexpr int kReplays = 12;
  ABSL_ASSIGN_OR_RETURN(const cuda::Stream stream, cuda::MakeStream(cuda::Priority::kLow));
  ABSL_ASSIGN_OR_RETURN(const cuda::Event start, cuda::MakeEvent());
  ABSL_ASSIGN_OR_RETURN(const cuda::Event end, cuda::MakeEvent());

  ABSL_ASSIGN_OR_RETURN(const cuda::Graph replay, cuda::Capture(stream.get(), enqueue));

  std::vector<double> times;
  for (int i = 0; i < kWarmUps + kReplays; ++i) {
    ABSL_RETURN_IF_ERROR(
        cuda::Check(cudaEventRecord(start.get(), stream.get()), "record an event"));
    ABSL_RETURN_IF_ERROR(
        cuda::Check(cudaGraphLaunch(replay.get(), stream.get()), "launch a graph"));
    ABSL_RETURN_IF_ERROR(cuda::Check(cudaEventRecord(end.get(), stream.get()), "record an event"));
    ABSL_RETURN_IF_ERROR(cuda::Check(cudaEventSynchronize(end.get()), "run a graph"));
    float milliseconds = 0;
    ABSL_RETURN_IF_ERROR(
        cuda::Check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "time a graph"));
    if (i >= kWarmUps) times.push_back(milliseconds * 1e3);
  }
  std::ranges::sort(times);
  return std::midpoint(times[kReplays / 2 - 1], times[kReplays / 2]);
}

}  // namespace rondo::bench
