#include "server/backend/cuda/quantized_gemm.h"

#include <algorithm>
#include <ranges>
#include <string_view>

#include "absl/status/status_macros.h"
#include "kernels/cuda/network/unsplit_product.h"

namespace rondo::cuda {

absl::Status QuantizedGemm::Enqueue(Product product, Queue queue,
                                    const ProductFusion& fusion) const {
  if (!CanReadCodes(product, fusion)) {
    ABSL_RETURN_IF_ERROR(Widen(product, queue.stream));
    // No PDL here, or the GEMM would start to read its weights before they were written.
    return gemm_.Enqueue(product, {.stream = queue.stream}, fusion);
  }
  ABSL_RETURN_IF_ERROR(Check(LaunchQuantizedProduct(Weight(), product, fusion, gemm_.gpu(), queue),
                             "multiply matrices"));
  for (const MatrixPatch& patch : matrix_.patches | std::views::drop(1)) {
    Product part = product;
    part.weight = patch.data;
    if (part.bias != nullptr) part.bias += patch.first_row * SizeOf(part.out.dtype);
    part.out_columns = {product.out_columns.first + patch.first_row, patch.rows};
    ABSL_RETURN_IF_ERROR(gemm_.Enqueue(part, queue, {.input_norm = fusion.input_norm}));
  }
  return absl::OkStatus();
}

absl::Status QuantizedGemm::EnqueuePrefill(Product product, Queue queue,
                                           const WideFusion& fusion) const {
  // With more rows, the wide product's speed makes up for the widening.
  constexpr int kMaxUnsplitRows = 384;
  const Columns out = product.out_columns;
  const int half = out.count / 2;
  const ProductFusion unsplit = {
      .epilogue = fusion.epilogue,
      .gate = {.in = {out.first + half, half},
               .out = out.first + half,
               .activation = Activation::kSilu},
      .normalize = {.residual = fusion.residual, .addend_scale = fusion.addend_scale, .out = out}};
  if (product.in.count <= kMaxUnsplitRows && matrix_.patches.size() <= 1 &&
      HasWideProduct(product.in.dtype, product.in_columns, out, gemm_.gpu()) &&
      CanReadCodes(product, unsplit)) {
    return Check(LaunchUnsplitProduct(Weight(), product, unsplit, gemm_.gpu(), queue),
                 "multiply matrices");
  }
  ABSL_RETURN_IF_ERROR(Widen(product, queue.stream));
  return gemm_.EnqueuePrefill(product, {.stream = queue.stream}, fusion);
}

QuantizedWeight QuantizedGemm::Weight() const {
  return {matrix_.codes, matrix_.patches.empty() ? MatrixPatch{} : matrix_.patches.front()};
}

// A second patch has a product of its own, after the epilogue has run. So the epilogue must only
// store a patch's outputs, and not convolve them. That holds even in a batch too large to fuse its
// convolution, because the answer decides the bits and so must not depend on the batch.
bool QuantizedGemm::CanReadCodes(const Product& product, const ProductFusion& fusion) const {
  if (!gemm_.CanFuse(product) || !matrix_.codes.has_fragments) return false;
  const bool stores = fusion.epilogue == Epilogue::kStore || fusion.epilogue == Epilogue::kConvolve;
  const Columns convolved = fusion.convolve.windows.in;
  return std::ranges::all_of(matrix_.patches, [&](const MatrixPatch& patch) {
    const int first = product.out_columns.first + patch.first_row;
    return stores &&
           (first >= convolved.first + convolved.count || first + patch.rows <= convolved.first);
  });
}

absl::Status QuantizedGemm::Widen(Product& product, cudaStream_t stream) const {
  constexpr std::string_view kAction = "widen quantised weights";
  const DType dtype = product.in.dtype;
  ABSL_RETURN_IF_ERROR(
      Check(LaunchWidenWeights({matrix_.codes, dtype, scratch_}, stream), kAction));
  const int64_t row_bytes = matrix_.codes.columns * SizeOf(dtype);
  for (const MatrixPatch& patch : matrix_.patches) {
    ABSL_RETURN_IF_ERROR(
        Check(cudaMemcpyAsync(scratch_ + patch.first_row * row_bytes, patch.data,
                              patch.rows * row_bytes, cudaMemcpyDeviceToDevice, stream),
              kAction));
  }
  product.weight = scratch_;
  return absl::OkStatus();
}

}  // namespace rondo::cuda
