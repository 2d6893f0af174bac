#include "server/backend/cuda/handles.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace rondo::cuda {

absl::Status Check(cudaError_t error, std::string_view action) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("cannot ", action, ": ", cudaGetErrorString(error)));
}

absl::StatusOr<void*> AllocateDeviceBytes(int64_t bytes, std::string_view purpose) {
  void* data = nullptr;
  ABSL_RETURN_IF_ERROR(
      Check(cudaMalloc(&data, bytes),
            absl::StrCat("allocate ", bytes, " bytes of GPU memory for ", purpose)));
  return data;
}

absl::StatusOr<void*> AllocatePinnedBytes(int64_t bytes, std::string_view purpose) {
  void* data = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cudaMallocHost(&data, bytes),
                             absl::StrCat("pin ", bytes, " bytes of host memory for ", purpose)));
  return data;
}

absl::StatusOr<Stream> MakeStream(Priority priority) {
  int low = 0;
  int high = 0;
  ABSL_RETURN_IF_ERROR(
      Check(cudaDeviceGetStreamPriorityRange(&low, &high), "read stream priorities"));
  const int number = std::max(low - static_cast<int>(priority), high);  // Less is more urgent.
  cudaStream_t stream = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, number),
                             "create a stream"));
  return Stream(stream);
}

absl::StatusOr<Event> MakeEvent() {
  cudaEvent_t event = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cudaEventCreate(&event), "create an event"));
  return Event(event);
}

absl::StatusOr<Graph> Capture(cudaStream_t stream,
                              absl::FunctionRef<absl::Status(cudaStream_t)> enqueue) {
  ABSL_RETURN_IF_ERROR(
      Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a graph"));
  absl::Status status = enqueue(stream);
  cudaGraph_t captured = nullptr;
  status.Update(Check(cudaStreamEndCapture(stream, &captured), "end a graph"));
  const std::unique_ptr<CUgraph_st, Releaser<cudaGraphDestroy>> owner(captured);
  ABSL_RETURN_IF_ERROR(status);
  cudaGraphExec_t graph = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cudaGraphInstantiate(&graph, captured), "build a graph"));
  return Graph(graph);
}

}  // namespace rondo::cuda
