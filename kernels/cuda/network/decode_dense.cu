// The mainloop of the decode GEMM (decode_product.cuh) for weights in bf16 or fp16. TMA loads both
// operands, and wgmma reads them from shared memory.
#include <utility>

#include "kernels/cuda/network/decode_product.cuh"

namespace rondo::cuda::decode_product {
namespace {

// A block's range of K. A stage holds one TMA box (kBoxColumns inputs) of the tile's weights,
// followed by one of the rows. With kGate, the weights come as two halves: gates, then values.
template <int Rows>
class DenseMainloop {
 public:
  static constexpr int kArrivalsPerWarp = 1;  // At the `consumed` barrier of a stage.

  __device__ DenseMainloop(const Arguments& arguments, std::byte* ring, Control<Rows>& control)
      : arguments_(arguments),
        ring_(ring),
        control_(control),
        weight_bytes_(arguments.tiling.outputs * kBoxRowBytes) {
    const int boxes = CeilDiv(arguments.product.in_columns.count, kBoxColumns);
    first_box_ = boxes * blockIdx.x / gridDim.x;
    boxes_ = boxes * (blockIdx.x + 1) / gridDim.x - first_box_;
  }

  // By one thread. It keeps only enough loads in flight to saturate memory, because the loads of
  // the inputs and those of the previous kernels would have to queue behind any more.
  __device__ void LoadWeights() const {
    using cute::TMA::CacheHintSm90;
    // Weights that are read once should not push states and activations out of the L2 cache.
    const auto hint = gridDim.y == 1 ? CacheHintSm90::EVICT_FIRST : CacheHintSm90::EVICT_NORMAL;
    const int parts = arguments_.fusion.epilogue == Epilogue::kGate ? 2 : 1;
    const int first_row = blockIdx.z * (arguments_.tiling.outputs / parts);
    PipelineState state;
    PipelineState oldest;
    for (int box = 0; box < boxes_; ++box, state.Advance(arguments_.stages)) {
      if (box >= arguments_.stages_in_flight) {
        control_.weights_loaded[oldest.stage].wait(oldest.phase);
        oldest.Advance(arguments_.stages);
      }
      AwaitFreeStage(arguments_, control_, box, state);
      auto& loaded = control_.weights_loaded[state.stage];
      loaded.arrive_and_expect_tx(weight_bytes_);
      Copy(arguments_.weight, loaded, hint, Weights(state), box, first_row);
      if (parts == 1) continue;
      Copy(arguments_.weight, loaded, hint, Weights(state) + weight_bytes_ / 2, box,
           arguments_.fusion.gate.in.count + first_row);
    }
  }

  // By one thread.
  __device__ void LoadInputs() const {
    PipelineState state;
    for (int box = 0; box < boxes_; ++box, state.Advance(arguments_.stages)) {
      AwaitFreeStage(arguments_, control_, box, state);
      auto& loaded = control_.inputs_loaded[state.stage];
      loaded.arrive_and_expect_tx(Rows * kBoxRowBytes);
      Copy(arguments_.in, loaded, cute::TMA::CacheHintSm90::EVICT_NORMAL,
           Weights(state) + weight_bytes_, box, blockIdx.y * Rows);
    }
  }

  // By a consumer warpgroup. If the tile ends within its 64 outputs, wgmma multiplies whatever
  // follows in shared memory, and those sums are dropped.
  template <bool Fp16>
  __device__ void Multiply(int warpgroup) const {
    float sums[Rows / 2];
    PipelineState state;
    int previous = 0;
    for (int box = 0; box < boxes_; ++box, state.Advance(arguments_.stages)) {
      const uint64_t weights =
          DescribeRows(Weights(state) + warpgroup * kWarpgroupOutputs * kBoxRowBytes);
      const uint64_t inputs = DescribeRows(Weights(state) + weight_bytes_);
      control_.weights_loaded[state.stage].wait(state.phase);
      control_.inputs_loaded[state.stage].wait(state.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int column = 0; column < kBoxColumns; column += 16) {
        [&]<int... I>(std::integer_sequence<int, I...>) {
          SharedWgmma<Fp16, Rows>::fma(
              weights + column / 8, inputs + column / 8, sums[I]...,
              static_cast<cute::SM90::GMMA::ScaleOut>(box > 0 || column > 0));
        }(std::make_integer_sequence<int, Rows / 2>{});
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (box > 0 && threadIdx.x % 32 == 0) control_.consumed[previous].arrive();
      previous = state.stage;
    }
    StoreSumsInRing<Rows>(arguments_, sums, ring_);
  }

 private:
  __device__ std::byte* Weights(PipelineState state) const {
    return ring_ + state.stage * (weight_bytes_ + Rows * kBoxRowBytes);
  }

  __device__ void Copy(const CUtensorMap& map, cutlass::arch::ClusterTransactionBarrier& loaded,
                       cute::TMA::CacheHintSm90 hint, std::byte* to, int box, int row) const {
    cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&loaded),
                                 static_cast<uint64_t>(hint), to, (first_box_ + box) * kBoxColumns,
                                 row);
  }

  const Arguments& arguments_;
  std::byte* const ring_;
  Control<Rows>& control_;
  const int weight_bytes_;  // Of a stage.
  int first_box_;
  int boxes_;
};

}  // namespace

cudaError_t Launch(const Arguments& arguments, Queue queue) {
  static_assert(ProductFusion::kMaxActivatedRows == kBlockRows[0]);
  if (arguments.block_rows == kBlockRows[0] && arguments.fusion.may_activate) {
    return LaunchFor<DenseMainloop, kBlockRows[0], /*Activates=*/true>(arguments, queue);
  }
  return LaunchForBlockRows<DenseMainloop>(arguments, queue);
}

}  // namespace rondo::cuda::decode_product
