// A matrix product for the few rows of a decode step, on Hopper. Its time is that of reading the
// weights, so its one aim is to keep memory busy, also while the kernels ahead of it still run.
//
// Work. A cluster takes a tile of 64 outputs, which lie along the long side of wgmma, with the
// batch's rows along the short one. Its blocks each sum a span of the inputs. In a block one thread
// feeds a ring of stages by TMA, and a warpgroup multiplies them. The rings fill nearly all shared
// memory, and take their first weights before the kernel ahead has ended: on an H100 that covers
// about 8 microseconds of norms, convolutions and recurrences.
//
// Precision. fp32 sums, in an order that depends on the weight's shape and the GPU alone.
#include <algorithm>
#include <bit>
#include <type_traits>
#include <utility>

#include "cute/arch/copy_sm90_tma.hpp"
#include "cute/arch/mma_sm90_gmma.hpp"
#include "cutlass/arch/barrier.h"
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/network/product.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

// The two widths of wgmma in use. With more rows, each block's own copy of the inputs costs as much
// as the early start gains.
constexpr int kFewRows = 8;
constexpr int kMaxRows = 32;

constexpr int kTileOutputs = 64;
constexpr int kMultiplyingWarps = 4;
constexpr int kThreads = (kMultiplyingWarps + 1) * 32;
constexpr int kMaxStages = 24;
constexpr int kMaxSpans = 8;  // The largest portable cluster.

// Of a multiprocessor's shared memory. The rest is for the small kernels that wait beside this one.
constexpr int kSharedBytes = 200 * 1024;
constexpr int kMaxResidentBlocks = 4;

struct Arguments {
  CUtensorMap weight;
  CUtensorMap in;
  Product product;
  int stages;
};

// kBoxColumns inputs of a tile's weights and of the batch's rows.
template <int Rows>
struct alignas(1024) ProductStage {
  uint16_t weight[kTileOutputs][kBoxColumns];
  uint16_t in[Rows][kBoxColumns];
};

// The ring of stages follows it.
template <int Rows>
struct alignas(1024) Shared {
  // [span, row, output]: every block's sums for the outputs that this one finishes.
  float sums[Rows * kTileOutputs];
  cutlass::arch::ClusterTransactionBarrier loaded[kMaxStages];
  cutlass::arch::ClusterBarrier consumed[kMaxStages];
};

// A place in the ring.
struct Turn {
  __device__ void Advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1;
  }

  int stage = 0;
  int phase = 0;
};

template <bool Fp16, int Rows>
constexpr auto ChooseInstruction() {
  namespace gmma = cute::SM90::GMMA;
  constexpr gmma::Major kK = gmma::Major::K;
  if constexpr (Rows == kFewRows) {
    return std::conditional_t<Fp16, gmma::MMA_64x8x16_F32F16F16_SS<kK, kK>,
                              gmma::MMA_64x8x16_F32BF16BF16_SS<kK, kK>>{};
  } else {
    return std::conditional_t<Fp16, gmma::MMA_64x32x16_F32F16F16_SS<kK, kK>,
                              gmma::MMA_64x32x16_F32BF16BF16_SS<kK, kK>>{};
  }
}

// Describes to wgmma the 16 columns of a box that start at `column`.
__device__ __forceinline__ uint64_t Describe(const void* box, int column) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{8 * kBoxColumns * 2 / 16} << 32;
  return kSwizzle128 | kEightRows | (cute::cast_smem_ptr_to_uint(box) / 16 + column / 8);
}

template <bool Fp16, int Rows>
class Span {
 public:
  __device__ Span(const Arguments& arguments, Shared<Rows>& shared)
      : arguments_(arguments),
        shared_(shared),
        ring_(reinterpret_cast<ProductStage<Rows>*>(&shared + 1)),
        share_(kTileOutputs / gridDim.x) {
    const int boxes = CeilDiv(arguments.product.in_columns.count, kBoxColumns);
    first_box_ = boxes * blockIdx.x / gridDim.x;
    boxes_ = boxes * (blockIdx.x + 1) / gridDim.x - first_box_;
  }

  // By one thread.
  __device__ void Load() const {
    const int stages = arguments_.stages;
    const int early = min(stages, boxes_);
    for (int box = 0; box < early; ++box) LoadWeights(box, box);
    AwaitPredecessor();
    for (int box = 0; box < early; ++box) LoadInputs(box, box);
    Turn turn;
    for (int box = early; box < boxes_; ++box, turn.Advance(stages)) {
      shared_.consumed[turn.stage].wait(turn.phase);
      LoadWeights(box, turn.stage);
      LoadInputs(box, turn.stage);
    }
  }

  // By the warpgroup.
  __device__ void Multiply() {
    Turn turn;
    int previous = 0;
    for (int box = 0; box < boxes_; ++box, turn.Advance(arguments_.stages)) {
      shared_.loaded[turn.stage].wait(turn.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int column = 0; column < kBoxColumns; column += 16) {
        Issue(ring_[turn.stage], column, box > 0 || column > 0,
              std::make_integer_sequence<int, kSums>{});
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (box > 0 && threadIdx.x % 32 == 0) shared_.consumed[previous].arrive();
      previous = turn.stage;
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : sums_) cute::warpgroup_fence_operand(sum);
  }

  // By the warpgroup: sends each sum to the block that finishes its output.
  __device__ void Scatter() const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = threadIdx.x / 32 * 16 + half * 8 + lane / 4;
      auto* sums = static_cast<float*>(__cluster_map_shared_rank(shared_.sums, output / share_)) +
                   blockIdx.x * Rows * share_ + output % share_;
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (row < arguments_.product.in.count)
          sums[row * share_] = sums_[i / 2 * 4 + half * 2 + i % 2];
      }
    }
  }

  // By the block: adds up the spans of its share of the tile's outputs.
  __device__ void Finish() const {
    const Product& product = arguments_.product;
    const DType dtype = product.out.dtype;
    const int mine = threadIdx.x % share_;
    const int output = blockIdx.y * kTileOutputs + blockIdx.x * share_ + mine;
    const int rows_at_once = kThreads / share_;
    if (output >= product.out_columns.count || threadIdx.x >= rows_at_once * share_) return;
    const float bias =
        product.bias != nullptr ? ToFloat(dtype, LoadBits(dtype, product.bias, output)) : 0;
    for (int row = threadIdx.x / share_; row < product.in.count; row += rows_at_once) {
      float sum = 0;
      for (int span = 0; span < gridDim.x; ++span) {
        sum += shared_.sums[(span * Rows + row) * share_ + mine];
      }
      StoreFloat(dtype, __fmaf_rn(sum, product.scale, bias),
                 product.out.At(row, product.out_columns.first), output);
    }
  }

 private:
  static constexpr int kSums = Rows / 2;  // Of a thread.

  __device__ int ColumnOf(int box) const { return (first_box_ + box) * kBoxColumns; }
  __device__ uint64_t* LoadedBarrier(int stage) const {
    return reinterpret_cast<uint64_t*>(&shared_.loaded[stage]);
  }

  // Weights are read once, so they should not push states and activations out of the L2 cache.
  __device__ void LoadWeights(int box, int stage) const {
    shared_.loaded[stage].arrive_and_expect_tx(sizeof(ProductStage<Rows>));
    cute::SM90_TMA_LOAD_2D::copy(&arguments_.weight, LoadedBarrier(stage),
                                 static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST),
                                 ring_[stage].weight, ColumnOf(box), blockIdx.y * kTileOutputs);
  }

  __device__ void LoadInputs(int box, int stage) const {
    cute::SM90_TMA_LOAD_2D::copy(&arguments_.in, LoadedBarrier(stage),
                                 static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 ring_[stage].in, ColumnOf(box), 0);
  }

  template <int... I>
  __device__ void Issue(const ProductStage<Rows>& stage, int column, bool add,
                        std::integer_sequence<int, I...> /*sums*/) {
    using Instruction = decltype(ChooseInstruction<Fp16, Rows>());
    Instruction::fma(Describe(stage.weight, column), Describe(stage.in, column), sums_[I]...,
                     static_cast<cute::SM90::GMMA::ScaleOut>(add));
  }

  const Arguments& arguments_;
  Shared<Rows>& shared_;
  ProductStage<Rows>* const ring_;
  const int share_;  // How many outputs each block of the cluster finishes.
  int first_box_;
  int boxes_;
  float sums_[kSums];
};

template <bool Fp16, int Rows>
__global__ void __launch_bounds__(kThreads, kMaxResidentBlocks)
    ThinProduct(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Rows>*>(memory);
  if (threadIdx.x < arguments.stages) {
    shared.loaded[threadIdx.x].init(1);
    shared.consumed[threadIdx.x].init(kMultiplyingWarps);
    cutlass::arch::fence_view_async_shared();
  }
  if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&arguments.in));
  }
  __syncthreads();
  // No block may write to another's shared memory until that one has started.
  __cluster_barrier_arrive_relaxed();

  Span<Fp16, Rows> span(arguments, shared);
  if (__shfl_sync(~0U, threadIdx.x / 32, 0) < kMultiplyingWarps) {
    AwaitPredecessor();
    span.Multiply();
    __cluster_barrier_wait();
    span.Scatter();
  } else {
    if (threadIdx.x % 32 == 0) span.Load();
    __syncwarp();
    AwaitPredecessor();
    __cluster_barrier_wait();
  }
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  span.Finish();
}

// As many as give each multiprocessor up to three blocks.
int ChooseSpans(int tiles, int boxes, const Gpu& gpu) {
  const int most = std::clamp(3 * gpu.multiprocessors / tiles, 1, std::min(kMaxSpans, boxes));
  return static_cast<int>(std::bit_floor<unsigned>(most));
}

// As many as leave room for all blocks at once, if a multiprocessor can hold its share of them.
template <int Rows>
int ChooseStages(int tiles, int spans, int boxes, const Gpu& gpu) {
  // Large clusters cannot use every multiprocessor.
  const int usable = spans <= 2 ? gpu.multiprocessors : gpu.multiprocessors * 7 / 8;
  const int resident = std::min(CeilDiv(tiles * spans, usable), kMaxResidentBlocks);
  const int fit = (kSharedBytes / resident - sizeof(Shared<Rows>)) / sizeof(ProductStage<Rows>);
  // A stage is released only once the next has arrived, so a ring needs two.
  return std::clamp(std::min(fit, CeilDiv(boxes, spans)), 2, kMaxStages);
}

template <bool Fp16, int Rows>
cudaError_t Launch(const Product& product, const Gpu& gpu, Queue queue) {
  const int inputs = product.in_columns.count;
  const int tiles = CeilDiv(product.out_columns.count, kTileOutputs);
  const int boxes = CeilDiv(inputs, kBoxColumns);
  const int spans = ChooseSpans(tiles, boxes, gpu);
  const int stages = ChooseStages<Rows>(tiles, spans, boxes, gpu);

  Arguments arguments = {.product = product, .stages = stages};
  cudaError_t error = MapMatrix({.data = product.weight,
                                 .rows = product.out_columns.count,
                                 .columns = inputs,
                                 .row_bytes = inputs * SizeOf(product.in.dtype),
                                 .box_rows = kTileOutputs,
                                 .promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B},
                                arguments.weight);
  if (error != cudaSuccess) return error;
  error = MapMatrix({.data = product.in.At(0, product.in_columns.first),
                     .rows = product.in.count,
                     .columns = inputs,
                     .row_bytes = product.in.stride * SizeOf(product.in.dtype),
                     .box_rows = Rows},
                    arguments.in);
  if (error != cudaSuccess) return error;
  error = cudaFuncSetAttribute(ThinProduct<Fp16, Rows>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kSharedBytes);
  if (error != cudaSuccess) return error;
  return LaunchKernel(ThinProduct<Fp16, Rows>,
                      {.grid = dim3(spans, tiles),
                       .block = kThreads,
                       .shared_bytes = sizeof(Shared<Rows>) + stages * sizeof(ProductStage<Rows>),
                       .stream = queue.stream,
                       .overlaps = queue.overlaps,
                       .cluster = static_cast<unsigned>(spans)},
                      arguments);
}

template <bool Fp16>
cudaError_t LaunchForRows(const Product& product, const Gpu& gpu, Queue queue) {
  return product.in.count <= kFewRows ? Launch<Fp16, kFewRows>(product, gpu, queue)
                                      : Launch<Fp16, kMaxRows>(product, gpu, queue);
}

}  // namespace

bool IsThin(const Product& product, const Gpu& gpu) {
  constexpr int kMaxTiles = 65535;  // A grid's limit.
  return gpu.compute_capability == 90 && product.in.dtype != DType::kFp32 &&
         product.in.count <= kMaxRows && product.in_columns.count % kColumnAlignment == 0 &&
         product.out_columns.count <= kMaxTiles * kTileOutputs;
}

cudaError_t LaunchThinProduct(const Product& product, const Gpu& gpu, Queue queue) {
  return product.in.dtype == DType::kFp16 ? LaunchForRows<true>(product, gpu, queue)
                                          : LaunchForRows<false>(product, gpu, queue);
}

}  // namespace rondo::cuda
