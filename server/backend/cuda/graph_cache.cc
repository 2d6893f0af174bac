#include "server/backend/cuda/graph_cache.h"

#include "absl/status/status_macros.h"
#include "spdlog/spdlog.h"

namespace rondo::cuda {

bool GraphCache::Has(Size size) const {
  const auto found = graphs_.find(size);
  return found != graphs_.end() && found->second != nullptr;
}

void GraphCache::Build(Size size, cudaStream_t stream, Enqueue enqueue) {
  const auto [entry, is_new] = graphs_.try_emplace(size);
  if (!is_new) return;
  absl::StatusOr<Graph> graph = Capture(stream, enqueue);
  const absl::Status status =
      graph.ok() ? Check(cudaGraphUpload(graph->get(), stream), "upload a graph") : graph.status();
  if (status.ok()) {
    entry->second = *std::move(graph);
    return;
  }
  // Otherwise the next launch would report the error as its own.
  static_cast<void>(cudaGetLastError());
  spdlog::warn("batches of {} segments and {} rows will be slower: {}", size.first, size.second,
               status.message());
}

absl::Status GraphCache::Launch(Size size, cudaStream_t stream, Enqueue enqueue) {
  if (Has(size)) return Check(cudaGraphLaunch(graphs_[size].get(), stream), "launch a graph");
  ABSL_RETURN_IF_ERROR(enqueue(stream));
  Build(size, stream, enqueue);
  return absl::OkStatus();
}

}  // namespace rondo::cuda
