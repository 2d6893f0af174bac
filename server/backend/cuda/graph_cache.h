#pragma once

#include <map>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/backend/cuda/handles.h"

namespace rondo::cuda {

// The CUDA graphs of some work that comes in many sizes. A graph only saves the host time, so work
// whose graph cannot be built, as when the GPU's memory is full, is launched kernel by kernel.
class GraphCache {
 public:
  using Size = std::pair<int, int>;  // Segments and rows.
  using Enqueue = absl::FunctionRef<absl::Status(cudaStream_t)>;

  bool Has(Size size) const;

  // Builds a size's graph, unless that has been tried. It does not run the work.
  void Build(Size size, cudaStream_t stream, Enqueue enqueue);

  // Puts the work on the stream. The first call for a size launches kernel by kernel, and builds
  // the graph while those kernels run.
  absl::Status Launch(Size size, cudaStream_t stream, Enqueue enqueue);

 private:
  std::map<Size, Graph> graphs_;  // Null for one that could not be built.
};

}  // namespace rondo::cuda
