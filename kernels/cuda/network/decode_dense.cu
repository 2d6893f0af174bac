// The decode product (decode_product.cuh) of weights in bf16 or fp16, which wgmma reads as they
// are.
#include <utility>

#include "kernels/cuda/network/decode_product.cuh"

namespace rondo::cuda::decode_product {
namespace {

template <bool Fp16, int Rows>
using Instruction =
    decltype(cute::SM90::GMMA::ss_op_selector<Half<Fp16>, Half<Fp16>, float, wgmma::Shape<Rows>>());

// A block's span of the inputs, and its way through the ring. A stage has kBoxColumns inputs of the
// tile's weights, and then of the rows.
template <int Rows>
class Span {
 public:
  static constexpr int kArrivalsOfWarp = 1;  // At a stage that it has consumed.

  __device__ Span(const Arguments& arguments, std::byte* ring, Control<Rows>& control)
      : arguments_(arguments),
        ring_(ring),
        control_(control),
        weight_bytes_(arguments.tiling.outputs * kRowBytes) {
    const int boxes = CeilDiv(arguments.product.in_columns.count, kBoxColumns);
    first_box_ = boxes * blockIdx.x / gridDim.x;
    boxes_ = boxes * (blockIdx.x + 1) / gridDim.x - first_box_;
  }

  // By one thread. It keeps only enough loads in flight to fill the memory's pipeline, since the
  // rows' inputs and the kernels ahead would have to queue behind any more.
  __device__ void LoadWeights() const {
    using cute::TMA::CacheHintSm90;
    // Weights that are read once should not push states and activations out of the L2 cache.
    const auto hint = gridDim.y == 1 ? CacheHintSm90::EVICT_FIRST : CacheHintSm90::EVICT_NORMAL;
    const int parts = arguments_.fusion.epilogue == Epilogue::kGate ? 2 : 1;
    const int first_row = blockIdx.z * (arguments_.tiling.outputs / parts);
    Turn turn;
    Turn oldest;
    for (int box = 0; box < boxes_; ++box, turn.Advance(arguments_.stages)) {
      if (box >= arguments_.stages_in_flight) {
        control_.weights_loaded[oldest.stage].wait(oldest.phase);
        oldest.Advance(arguments_.stages);
      }
      AwaitRoom(box, turn);
      auto& loaded = control_.weights_loaded[turn.stage];
      loaded.arrive_and_expect_tx(weight_bytes_);
      Copy(arguments_.weight, loaded, hint, Weights(turn), box, first_row);
      if (parts == 1) continue;
      Copy(arguments_.weight, loaded, hint, Weights(turn) + weight_bytes_ / 2, box,
           arguments_.fusion.gate.in.count + first_row);
    }
  }

  // By one thread.
  __device__ void LoadInputs() const {
    Turn turn;
    for (int box = 0; box < boxes_; ++box, turn.Advance(arguments_.stages)) {
      AwaitRoom(box, turn);
      auto& loaded = control_.inputs_loaded[turn.stage];
      loaded.arrive_and_expect_tx(Rows * kRowBytes);
      Copy(arguments_.in, loaded, cute::TMA::CacheHintSm90::EVICT_NORMAL,
           Weights(turn) + weight_bytes_, box, blockIdx.y * Rows);
    }
  }

  // By a warpgroup. Rows of wgmma past the tile's end multiply whatever follows it, and are
  // dropped.
  template <bool Fp16>
  __device__ void Multiply(int warpgroup) const {
    float sums[Rows / 2];
    Turn turn;
    int previous = 0;
    for (int box = 0; box < boxes_; ++box, turn.Advance(arguments_.stages)) {
      const uint64_t weights =
          DescribeRows(Weights(turn) + warpgroup * kWarpgroupOutputs * kRowBytes);
      const uint64_t inputs = DescribeRows(Weights(turn) + weight_bytes_);
      control_.weights_loaded[turn.stage].wait(turn.phase);
      control_.inputs_loaded[turn.stage].wait(turn.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int column = 0; column < kBoxColumns; column += 16) {
        [&]<int... I>(std::integer_sequence<int, I...>) {
          Instruction<Fp16, Rows>::fma(
              weights + column / 8, inputs + column / 8, sums[I]...,
              static_cast<cute::SM90::GMMA::ScaleOut>(box > 0 || column > 0));
        }(std::make_integer_sequence<int, Rows / 2>{});
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (box > 0 && threadIdx.x % 32 == 0) control_.consumed[previous].arrive();
      previous = turn.stage;
    }
    LeaveSums<Rows>(arguments_, sums, ring_);
  }

 private:
  __device__ std::byte* Weights(Turn turn) const {
    return ring_ + turn.stage * (weight_bytes_ + Rows * kRowBytes);
  }

  __device__ void AwaitRoom(int box, Turn turn) const {
    if (box >= arguments_.stages) control_.consumed[turn.stage].wait(turn.phase ^ 1);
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
  if (arguments.block_rows == kBlockRows[0]) {
    return arguments.fusion.may_activate
               ? LaunchFor<Span, kBlockRows[0], /*Activates=*/true>(arguments, queue)
               : LaunchFor<Span, kBlockRows[0]>(arguments, queue);
  }
  if (arguments.block_rows == kBlockRows[1])
    return LaunchFor<Span, kBlockRows[1]>(arguments, queue);
  if (arguments.block_rows == kBlockRows[2])
    return LaunchFor<Span, kBlockRows[2]>(arguments, queue);
  return LaunchFor<Span, kBlockRows[3]>(arguments, queue);
}

}  // namespace rondo::cuda::decode_product
