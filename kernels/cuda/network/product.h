// The description of a network's GEMM ("product"), and the launcher of Rondo's own GEMM for a
// decode's rows. decode_product.cuh has that kernel.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>

#include "kernels/cuda/deferred_norm.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/network/launch.h"
#include "kernels/cuda/network/predict.h"

namespace rondo::cuda {

// For each of the rows, out = scale * weight · in + bias, summed in fp32. All pointers are the
// device's, and aligned to 16 bytes.
struct Product {
  const std::byte* weight;  // [out_columns.count, in_columns.count], in the dtype of `in`.
  const std::byte* bias;    // In the dtype of `out`, or null.
  Rows in;
  Columns in_columns;
  Rows out;
  Columns out_columns;
  float scale = 1;
};

// What the decode GEMM does with its outputs. All but the first two require 16-bit outputs, and
// round them before any further arithmetic, as if they had been stored.
enum class Epilogue {
  kStore,
  // Summarises them as fp32 logits, and stores those of the rows that are not greedy.
  kSummarize,
  // Stores them, and runs a Convolve on some of their columns, with the bits of LaunchConvolve.
  kConvolve,
  // The first half of the outputs gates the second, as in LaunchGate. Only the result is stored.
  kGate,
  // Adds them to the residual without storing them, and starts a DeferredNorm of the new residual
  // if the norm has a weight. The decode GEMM has this in bf16 only.
  kAddToResidual,
};

// How the decode GEMM divides a weight among its blocks. This fixes the order of every sum. It
// depends only on the weight's shape, the epilogue and the GPU, so a row has the same bits in any
// batch.
struct ProductTiling {
  static constexpr int kMaxOutputs = 192;
  static constexpr int kMaxSplits = 4;

  static ProductTiling For(int outputs, int inputs, Epilogue epilogue, const Gpu& gpu);

  // How many partial sums of squares Epilogue::kAddToResidual writes for each row.
  int NormParts() const;

  // The most rows for Epilogue::kConvolve, whose partial sums take shared memory from the mainloop.
  constexpr int MostConvolvedRows() const { return outputs <= 128 ? 128 : 64; }

  int outputs;  // In each tile.
  int tiles;
  int splits;  // Split-K: so many blocks, one cluster, each sum a range of the inputs for a tile.
};

// The work of neighbouring stages that is fused into a decode GEMM.
struct ProductFusion {
  static constexpr int kMaxActivations = 2;
  static constexpr int kMaxActivatedRows = 8;
  static constexpr int kMaxTaps = 4;
  static constexpr int MostConvolvedSegments(int rows) { return rows > 32 ? rows : 32; }

  // If it has any parts, the GEMM finishes this RMS norm of its inputs by scaling its outputs.
  DeferredNorm input_norm;

  // Each epilogue has its own arguments below, whose `rows` are ignored. Their column counts are
  // multiples of kColumnAlignment.
  Epilogue epilogue = Epilogue::kStore;
  ConvolveArguments convolve;
  ModulateArguments gate;
  NormalizeArguments normalize;
  float* squares;  // Where kAddToResidual writes the partial sums of its DeferredNorm.
  PredictArguments predict;
  // With `may_activate`, dense weights and up to kMaxActivatedRows rows, Epilogue::kStore first
  // runs these on 16-bit outputs, with the bits of LaunchTransform. They do not overlap, and may be
  // empty.
  std::array<Pointwise, kMaxActivations> activations = {};
  // Selects the instantiation that has the activations. Switching between kernels costs over a
  // microsecond, so a network sets this for all of its GEMMs or for none.
  bool may_activate = false;
};

// Whether a GPU has the kernel for a dtype: 16-bit inputs, on Hopper.
constexpr bool HasDecodeProduct(DType dtype, const Gpu& gpu) {
  return gpu.compute_capability == 90 && dtype != DType::kFp32;
}

// For any number of rows. The number of inputs is a multiple of kColumnAlignment.
cudaError_t LaunchDecodeProduct(const Product& product, const ProductFusion& fusion, const Gpu& gpu,
                                Queue queue);

}  // namespace rondo::cuda
