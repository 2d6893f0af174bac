// What every epilogue of the decode GEMM (decode_product.cuh) builds on: the split-K reduction over
// a cluster's distributed shared memory, the row scales of a deferred RMS norm, and the stores.
//
// Work. A thread has a strip of kStrip neighbouring outputs, and a team of threads covers one row
// of the tile. The rows are dealt round-robin to all the teams of the cluster.
//
// Precision. The splits' fp32 sums are added in the order of their blocks.
#pragma once

#include "cutlass/arch/barrier.h"
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/network/decode_plan.h"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda::decode_product {

using Values = Strip<kStrip>;

// Bypasses the L1 cache, which may hold stale values that an earlier kernel read.
__device__ __forceinline__ Values LoadFloats(const float* from) {
  return ToQuad(__ldcg(reinterpret_cast<const float4*>(from)));
}

__device__ __forceinline__ void StoreFloats(const Values& x, float* to) {
  *reinterpret_cast<float4*>(to) = {x[0], x[1], x[2], x[3]};
}

// Rounds to a 16-bit dtype, in place, and returns the bits.
__device__ __forceinline__ uint2 Round(DType dtype, Values& x) {
  uint32_t words[2];
#pragma unroll
  for (int i = 0; i < kStrip; i += 2) {
    float2 rounded;
    if (dtype == DType::kBf16) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(x[i], x[i + 1]);
      words[i / 2] = reinterpret_cast<const uint32_t&>(pair);
      rounded = __bfloat1622float2(pair);
    } else {
      const __half2 pair = __floats2half2_rn(x[i], x[i + 1]);
      words[i / 2] = reinterpret_cast<const uint32_t&>(pair);
      rounded = __half22float2(pair);
    }
    x[i] = rounded.x;
    x[i + 1] = rounded.y;
  }
  return {words[0], words[1]};
}

// A cluster barrier that publishes only writes to shared memory. The usual one also waits for a
// round trip to the L2 cache.
__device__ __forceinline__ void SyncCluster() {
  __syncwarp();
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n"
      "barrier.cluster.wait;" ::
          : "memory");
}

// The barrier at which the consumers hand their sums to the epilogue warps. Without split-K there
// is no cluster, so it is an mbarrier at which every thread arrives. compute-sanitizer's racecheck
// understands neither a named barrier between warps that run different code, nor one lane that
// arrives for its warp.
class SumsBarrier {
 public:
  __device__ void Initialize() { barrier_.init(blockDim.x - kProducerThreads); }

  __device__ void Arrive() {
    if (gridDim.x > 1) return SyncCluster();
    barrier_.arrive();
  }

  __device__ void ArriveAndWait() {
    Arrive();
    if (gridDim.x == 1) barrier_.wait(0);
  }

 private:
  cutlass::arch::ClusterBarrier barrier_;
};

// Reads distributed shared memory: the address `own`, in another block of the cluster.
__device__ __forceinline__ float4 LoadFromBlock(int block, const float4* own) {
  float4 x;
  asm volatile(
      "{ .reg .u32 address;\n"
      "mapa.shared::cluster.u32 address, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [address]; }"
      : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(own))), "r"(block));
  return x;
}

// Where a thread stores its strip of each row of a block.
class Destination {
 public:
  // Only `count` columns exist from `column` on.
  __device__ Destination(const Rows& out, int first_row, int column, int count = kStrip)
      : first_(out.At(first_row, column)),
        row_bytes_(out.stride * SizeOf(out.dtype)),
        dtype_(out.dtype),
        count_(count) {}

  // For a whole strip of a 16-bit dtype. It leaves `x` as it was stored.
  __device__ void StoreRounded(Values& x, int row) const {
    *reinterpret_cast<uint2*>(At(row)) = Round(dtype_, x);
  }

  __device__ void Store(Values x, int row) const {
    if (count_ >= kStrip) {
      return dtype_ == DType::kFp32 ? StoreFloats(x, reinterpret_cast<float*>(At(row)))
                                    : StoreRounded(x, row);
    }
#pragma unroll
    for (int i = 0; i < kStrip - 1; ++i) {
      if (i < count_) StoreFloat(dtype_, x[i], At(row), i);
    }
  }

 private:
  __device__ std::byte* At(int row) const { return first_ + int64_t{row} * row_bytes_; }

  std::byte* const first_;
  const int row_bytes_;
  const DType dtype_;
  const int count_;
};

// What the epilogue warps keep in shared memory.
template <int Rows>
struct EpilogueShared {
  SumsBarrier sums;
  float scales[Rows];
  bool greedy[Rows];
  Segment segments[ProductFusion::MostConvolvedSegments(Rows)];
};

// An epilogue thread's rows and columns, and its view of the cluster's sums.
template <int Rows>
class EpilogueThread {
 public:
  static constexpr int kNoRow = 1 << 20;  // Larger than any row.
  // Rows whose loads a thread keeps in flight together.
  static constexpr int kRowsAtOnce = Rows == kBlockRows[0] ? 1 : 2;

  __device__ EpilogueThread(const Arguments& arguments, float* sums, EpilogueShared<Rows>& shared,
                            int thread)
      : arguments_(arguments),
        sums_(sums),
        shared_(shared),
        thread_(thread),
        rows_(min(Rows, arguments.product.in.count - static_cast<int>(blockIdx.y) * Rows)),
        column_(thread % arguments.team_size * kStrip),
        stride_(threads() / arguments.team_size * gridDim.x),
        first_(thread / arguments.team_size * gridDim.x + blockIdx.x) {
    if (first_ >= stride_) first_ = kNoRow;  // Left-over threads form no team.
  }

  __device__ const Arguments& arguments() const { return arguments_; }
  __device__ EpilogueShared<Rows>& shared() const { return shared_; }
  __device__ float* partial_sums() const {
    return &sums_[(arguments_.ring_bytes + ControlBytes(Rows)) / sizeof(float)];
  }
  __device__ int thread() const { return thread_; }
  __device__ int threads() const { return arguments_.epilogue_threads; }
  __device__ int rows() const { return rows_; }      // Of the block.
  __device__ int column() const { return column_; }  // In the tile.

  // The thread takes the rows first(), first() + stride() and so on.
  __device__ int first() const { return first_; }
  __device__ int stride() const { return stride_; }

  // The first output of the thread's strip. A MatrixPatch has tiles of its own, so if another tile
  // computes that output, this returns one beyond the last.
  __device__ int Output() const {
    const Columns patch = arguments_.patch;
    const int patch_tile = blockIdx.z - arguments_.tiling.tiles;
    const int output = column_ + (patch_tile < 0 ? blockIdx.z * arguments_.tiling.outputs
                                                 : patch.first + patch_tile * kWarpgroupOutputs);
    const bool patched = static_cast<unsigned>(output - patch.first) < patch.count;
    const bool own = patch_tile < 0 ? !patched : patched && column_ < kWarpgroupOutputs;
    return own ? output : arguments_.product.out_columns.count + column_;
  }

  static __device__ int BatchRow(int row) { return blockIdx.y * Rows + row; }

  __device__ Values Bias(int output) const {
    const Product& product = arguments_.product;
    const DType dtype = product.out.dtype;
    return MakeStrip<kStrip>([&](int i) {
      const bool exists = product.bias != nullptr && output + i < product.out_columns.count;
      return exists ? ToFloat(dtype, LoadBits(dtype, product.bias, output + i)) : 0;
    });
  }

  __device__ Destination To(int column, int count = kStrip) const {
    return {arguments_.product.out, BatchRow(0), column, count};
  }

  // Computes each row's scale: Product::scale, divided by the row's RMS if the input has a
  // DeferredNorm. Eight lanes share a row. The previous kernel must have ended.
  __device__ void ComputeRowScales() const {
    constexpr int kLanes = 8;
    constexpr int kLoads = 8;  // That a thread keeps in flight, over so many rows.
    constexpr int kRows = Rows <= 32 ? 1 : Rows / 32;
    const DeferredNorm& norm = arguments_.fusion.input_norm;
    const int teams = threads() / kLanes;
#pragma unroll 1
    for (int first = 0; first < rows_; first += kRows * teams) {
      const auto row_of = [&](int r) { return first + r * teams + thread_ / kLanes; };
      float sums[kRows] = {};
#pragma unroll 1
      for (int begin = thread_ % kLanes * kStrip; begin < norm.parts;
           begin += kLoads / kRows * kLanes * kStrip) {
        const auto part_of = [&](int load) { return begin + load / kRows * kLanes * kStrip; };
        Values squares[kLoads] = {};
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
          const int row = row_of(load % kRows);
          if (row < rows_ && part_of(load) < norm.parts)
            squares[load] = LoadFloats(norm.SquaresOf(BatchRow(row)) + part_of(load));
        }
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
#pragma unroll
          for (int j = 0; j < kStrip; ++j) {
            sums[load % kRows] += part_of(load) + j < norm.parts ? squares[load][j] : 0;
          }
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float sum = sums[r];
#pragma unroll
        for (int lanes = 1; lanes < kLanes; lanes *= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
        const float factor =
            norm.parts > 0 ? rsqrtf(__fdividef(sum, norm.columns) + norm.epsilon) : 1;
        if (row_of(r) < rows_) shared_.scales[row_of(r)] = factor * arguments_.product.scale;
      }
    }
  }

  // Also makes the scales visible to all epilogue threads.
  __device__ void AwaitSums() const { shared_.sums.ArriveAndWait(); }

  // scale * sum + bias at a column of the tile, for the rows from `first` on, stride() apart. Rows
  // past the end repeat the last.
  template <int Count>
  __device__ void Outputs(int first, int column, const Values& bias, Values (&x)[Count]) const {
    const auto row = [&](int i) { return min(first + i * stride_, rows_ - 1); };
    if (gridDim.x == 1) {
#pragma unroll
      for (int i = 0; i < Count; ++i) x[i] = ToQuad(*SumsAt(row(i), column));
    } else {
      float4 splits[Count][ProductTiling::kMaxSplits] = {};
#pragma unroll
      for (int split = 0; split < ProductTiling::kMaxSplits; ++split) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          if (split < 2 || split < gridDim.x)
            splits[i][split] = LoadFromBlock(split, SumsAt(row(i), column));
        }
      }
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        x[i] = ToQuad(splits[i][0]);
#pragma unroll
        for (int split = 1; split < ProductTiling::kMaxSplits; ++split) {
          x[i] = MakeStrip<kStrip>([&](int j) { return x[i][j] + ToQuad(splits[i][split])[j]; });
        }
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float scale = shared_.scales[row(i)];
      x[i] = MakeStrip<kStrip>([&](int j) { return __fmaf_rn(x[i][j], scale, bias[j]); });
    }
  }

  // The same for one row of a GEMM with no split-K and no bias.
  __device__ Values OwnOutputs(int row, int column) const {
    const Values sums = ToQuad(*SumsAt(row, column));
    return MakeStrip<kStrip>([&](int i) { return __fmul_rn(sums[i], shared_.scales[row]); });
  }

 private:
  __device__ const float4* SumsAt(int row, int column) const {
    return reinterpret_cast<const float4*>(sums_ + row * SumsPitch(arguments_.tiling.outputs) +
                                           column);
  }

  const Arguments& arguments_;
  float* const sums_;
  EpilogueShared<Rows>& shared_;
  const int thread_;
  const int rows_;
  const int column_;
  const int stride_;
  int first_;
};

}  // namespace rondo::cuda::decode_product
