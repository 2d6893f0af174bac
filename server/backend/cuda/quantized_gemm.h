#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "server/backend/cuda/gemm.h"
#include "server/backend/cuda/quantized_weights.h"

namespace rondo::cuda {

// Gemm's products, with a quantised matrix as the weight of each.
//
// Decode on Hopper reads the codes themselves. Any other product first widens the whole matrix into
// scratch memory, which costs a prefill little, and works on any GPU and in any dtype. Which way a
// product goes never depends on its rows, so Gemm's promise of the same bits holds.
class QuantizedGemm {
 public:
  QuantizedGemm(Gemm& gemm, const DeviceMatrix& matrix, std::byte* scratch)
      : gemm_(gemm), matrix_(matrix), scratch_(scratch) {}

  absl::Status Enqueue(Product product, Queue queue, const ProductFusion& fusion = {}) const;
  absl::Status EnqueuePrefill(Product product, Queue queue, const WideFusion& fusion = {}) const;

 private:
  bool CanPatch(const Product& product, const ProductFusion& fusion) const;
  // Makes the scratch memory the product's weight.
  absl::Status Widen(Product& product, cudaStream_t stream) const;

  Gemm& gemm_;
  const DeviceMatrix& matrix_;
  std::byte* scratch_;
};

}  // namespace rondo::cuda
