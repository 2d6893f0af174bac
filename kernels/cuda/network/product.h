// A matrix product of a network, and Rondo's own kernel for the rows of a decode.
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

// What a decode product does with its outputs. All but the first two have 16-bit outputs, and
// round them before they go on, as if they had been stored.
enum class Epilogue {
  kStore,
  // Summarises them as fp32 logits, and stores those of the rows that are not greedy.
  kSummarize,
  // Stores them, and runs a Convolve on some. The bits are those of LaunchConvolve.
  kConvolve,
  // The first half gate the second, as in LaunchGate, and only the result is stored.
  kGate,
  // Adds them to the residual, and starts a DeferredNorm of that if it has a weight. They are not
  // stored.
  kAddToResidual,
};

// How blocks share a weight. The order of every sum follows from this, and this follows from the
// weight's shape, the epilogue and the GPU. So no batch changes a bit.
struct ProductTiling {
  static constexpr int kMaxOutputs = 192;
  static constexpr int kMaxSpans = 4;

  static ProductTiling For(int outputs, int inputs, Epilogue epilogue, const Gpu& gpu);

  // Of a row's squares, that Epilogue::kAddToResidual leaves.
  int NormParts() const;

  int outputs;  // Of a tile.
  int tiles;
  int spans;  // A block sums one span of the inputs for one tile.
};

// The work of neighbouring stages that a decode product takes on.
struct ProductFusion {
  static constexpr int kMaxActivations = 2;
  static constexpr int kMaxActivatedRows = 8;
  static constexpr int kMaxTaps = 4;
  static constexpr int kMaxConvolvedRows = 128;
  static constexpr int MostConvolvedSegments(int rows) { return rows > 32 ? rows : 32; }

  // Finishes this norm of the inputs, if it has any parts.
  DeferredNorm input_norm;

  // Each has its own arguments below, whose `rows` are ignored. Their column counts are multiples
  // of kColumnAlignment.
  Epilogue epilogue = Epilogue::kStore;
  ConvolveArguments convolve;
  ModulateArguments gate;
  NormalizeArguments normalize;
  float* squares;  // For `normalize`.
  PredictArguments predict;
  // With `may_activate`, dense weights and up to kMaxActivatedRows rows, Epilogue::kStore first
  // runs these on 16-bit outputs, with the bits of LaunchTransform. They do not overlap, and may be
  // empty.
  std::array<Pointwise, kMaxActivations> activations = {};
  // It picks another kernel. A change of kernel costs over a microsecond, so a network sets this
  // for all of its products or for none.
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
