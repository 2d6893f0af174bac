// The matrix product of a prefill's rows on Hopper, with tiles of up to 128 x 256.
//
// Each output is summed over its inputs in one piece and in order. So a row's result depends
// neither on the other rows nor on the tiling, which is free to follow the batch.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/network/product.h"
#include "kernels/round_up.h"

namespace rondo::cuda {

// A norm of the residual that two wide products share, as in a DeferredNorm. Its parts are the same
// for any tiling, and its squares lie as [part, row].
struct WideNorm {
  static constexpr int kPartColumns = 32;
  static constexpr int PitchFor(int rows) { return RoundUp(rows, 4); }

  float* squares = nullptr;
  const float* weight = nullptr;
  int out = 0;  // The first column.
  float epsilon = 0;
};

// The work of neighbouring stages that a wide product takes on.
struct WideFusion {
  // kStore, kGate with silu, or kAddToResidual.
  Epilogue epilogue = Epilogue::kStore;
  float* residual = nullptr;  // Dense, from the product's first row on.
  float addend_scale = 1;
  // With squares, the product finishes the first of these, and starts the second.
  WideNorm input_norm;
  WideNorm output_norm;
};

// A block works on tiles of so many rows of the batch and of the weight. The blocks of a cluster,
// at most two, take neighbouring tiles, and load only once what those have in common.
struct WideTiling {
  int rows;
  int outputs;
  int cluster_rows;
  int cluster_outputs;
};

// Whether LaunchWideProduct can run a Project of this shape, with any number of rows.
constexpr bool HasWideProduct(DType dtype, Columns in, Columns out, const Gpu& gpu) {
  return gpu.compute_capability == 90 && dtype != DType::kFp32 &&
         in.count % kColumnAlignment == 0 && out.count % kColumnAlignment == 0;
}

// All tilings that the kernel has, and the one of them with the least predicted time.
std::vector<WideTiling> WideTilings(Epilogue epilogue);
WideTiling ChooseTiling(const Product& product, Epilogue epilogue, const Gpu& gpu);

// The product has one dtype and no scale. With `queue.overlaps` it starts to read the weight before
// the kernels ahead have ended.
cudaError_t LaunchWideProduct(const Product& product, const WideFusion& fusion,
                              const WideTiling& tiling, const Gpu& gpu, Queue queue);

}  // namespace rondo::cuda
