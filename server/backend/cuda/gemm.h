// A network's GEMMs: by Rondo's own kernels where a GPU has them, and otherwise by cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "kernels/cuda/network/product.h"
#include "kernels/cuda/wide_product/launch.h"
#include "server/backend/cuda/handles.h"

namespace rondo::cuda {

// One thread at a time may use it. Its GEMMs share a workspace, so they must not run concurrently.
class Gemm {
 public:
  static constexpr int64_t kWorkspaceBytes = 32 << 20;

  // With `same_bits`, a row's result does not depend on how many rows there are: cuBLASLt uses one
  // algorithm for each shape of weight, and no split-K.
  Gemm(const Gpu& gpu, bool same_bits) : gpu_(gpu), same_bits_(same_bits) {}

  absl::Status Allocate();

  const Gpu& gpu() const { return gpu_; }

  // Whether Rondo's own kernel runs a product in decode, which may then have a `fusion`.
  bool CanFuse(const Product& product) const {
    return HasDecodeProduct(product.in.dtype, gpu_) &&
           product.in_columns.count % kColumnAlignment == 0;
  }

  // Enqueue multiplies decode's rows and EnqueuePrefill prefill's. The two sum in different orders.
  // A language model's head uses Enqueue in both phases.
  absl::Status Enqueue(const Product& product, Queue queue, const ProductFusion& fusion = {});
  absl::Status EnqueuePrefill(const Product& product, Queue queue, const WideFusion& fusion = {});

 private:
  // Everything about a product that bears on its algorithm.
  using Key = std::tuple<int, int, int, int64_t, int64_t, DType, DType, bool>;

  absl::Status EnqueueByLibrary(const Product& product, Queue queue);
  absl::StatusOr<const cublasLtMatmulAlgo_t*> Choose(Product product);

  const Gpu gpu_;
  const bool same_bits_;
  std::unique_ptr<cublasLtContext, Releaser<cublasLtDestroy>> library_;
  DeviceArray<std::byte> workspace_;
  absl::flat_hash_map<Key, cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace rondo::cuda
