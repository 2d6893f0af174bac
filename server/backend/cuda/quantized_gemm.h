#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "kernels/cuda/network/quantized_product.h"
#include "server/backend/cuda/gemm.h"
#include "server/backend/cuda/quantized_weights.h"

namespace rondo::cuda {

// Gemm's products, with a quantised matrix as the weight of each.
//
// On Hopper, decode and a short prefill read the codes themselves. Any other GEMM first dequantises
// ("widens") the whole matrix into scratch memory, which costs a long prefill little, and works on
// any GPU and in any dtype. A prefill has the same bits either way, and for decode the choice never
// depends on the batch.
class QuantizedGemm {
 public:
  QuantizedGemm(Gemm& gemm, const DeviceMatrix& matrix, std::byte* scratch)
      : gemm_(gemm), matrix_(matrix), scratch_(scratch) {}

  absl::Status Enqueue(Product product, Queue queue, const ProductFusion& fusion = {}) const;
  absl::Status EnqueuePrefill(Product product, Queue queue, const WideFusion& fusion = {}) const;

 private:
  QuantizedWeight Weight() const;  // With the first patch. Any other needs a product of its own.
  bool CanReadCodes(const Product& product, const ProductFusion& fusion) const;
  // Makes the scratch memory the product's weight.
  absl::Status Widen(Product& product, cudaStream_t stream) const;

  Gemm& gemm_;
  const DeviceMatrix& matrix_;
  std::byte* scratch_;
};

}  // namespace rondo::cuda
