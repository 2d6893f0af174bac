// The launcher of Rondo's GEMM for a prefill's rows on Hopper (the "wide product"), with tiles of
// up to 128 x 256. kernel.cuh has the kernel.
//
// There is no split-K: one warpgroup sums all the inputs of an output in order. So a row's result
// depends neither on the other rows nor on the tiling, which may be chosen for each batch.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/network/product.h"
#include "kernels/round_up.h"

namespace rondo::cuda {

// An RMS norm of the residual that one GEMM starts and the next finishes, as in a DeferredNorm.
// Each partial sum of squares covers kPartColumns columns, whatever the tiling. They lie as [part,
// row].
struct WideNorm {
  static constexpr int kPartColumns = 32;
  static constexpr int PitchFor(int rows) { return RoundUp(rows, 4); }

  float* squares = nullptr;
  const float* weight = nullptr;
  int out = 0;  // The first column of weight * residual, which the next GEMM reads.
  float epsilon = 0;
};

// The work of neighbouring stages that is fused into the GEMM.
struct WideFusion {
  // kStore, kGate with silu, or kAddToResidual.
  Epilogue epilogue = Epilogue::kStore;
  float* residual = nullptr;  // Dense, from the product's first row on.
  float addend_scale = 1;
  // The GEMM finishes the first of these norms and starts the second, if they have `squares`.
  WideNorm input_norm;
  WideNorm output_norm;
};

// A block works on tiles of so many rows and outputs. A cluster has one or two blocks, which take
// neighbouring tiles and share one operand by TMA multicast.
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

// The inputs and outputs must have one dtype, and `scale` must be 1. With `queue.overlaps`, the
// kernel starts to read the weight before the previous kernels have ended.
cudaError_t LaunchWideProduct(const Product& product, const WideFusion& fusion,
                              const WideTiling& tiling, const Gpu& gpu, Queue queue);

}  // namespace rondo::cuda
