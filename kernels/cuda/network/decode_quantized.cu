// The mainloop of the decode GEMM (decode_product.cuh) for a QuantizedMatrix, in FP8 or 4 bits.
//
// Work. The codes reach shared memory as they are stored, in the units of quantized_matrix.h. Each
// lane dequantises ("widens") its own, and gives them to wgmma in registers. Rows that are not
// quantised (a MatrixPatch) have extra blocks, in which wgmma reads 16-bit weights from shared
// memory. A tile of only 64 outputs uses sliced-K: see Arguments::k_slices.
//
// Precision. A weight is scaled and rounded to the activations' dtype. Activations are never
// quantised.
#include <utility>

#include "kernels/cuda/network/decode_product.cuh"
#include "kernels/cuda/quantized.cuh"

namespace rondo::cuda::decode_product {
namespace {

constexpr int kUnitRows = QuantizedMatrix::kUnitRows;
constexpr int kUnitColumns = QuantizedMatrix::kUnitColumns;
constexpr int kBoxes = kUnitColumns / kBoxColumns;  // TMA boxes of inputs in a stage.
constexpr int kPatchBoxBytes = kWarpgroupOutputs * kBoxRowBytes;
constexpr int kBoxSteps = kBoxColumns / 16;  // wgmma instructions for each box.

template <bool Fp16, int Rows>
using RegisterWgmma =
    decltype(cute::SM90::GMMA::rs_op_selector<Half<Fp16>, Half<Fp16>, float, wgmma::Shape<Rows>>());

// Dequantises one of the two rows of weights that a lane gives to wgmma, for one stage. With
// `Grouped`, each quarter of the stage may have a scale of its own. Without `Ahead`, it saves
// registers by loading the second half of the FP8 codes only when they are needed.
template <Encoding Format, bool Fp16, bool Grouped, bool Ahead>
class WeightRow {
 public:
  __device__ WeightRow(const std::byte* unit, int groups)
      : words_(reinterpret_cast<const uint4*>(unit) + threadIdx.x % 32),
        scales_(reinterpret_cast<const uint32_t*>(unit + kCodeBytes) + threadIdx.x % 32 / 4),
        groups_(groups),
        loaded_{words_[0], kFp8 && Ahead ? words_[32] : uint4{}} {
    widener_.SetScale(scales_[0]);
  }

  // Returns two weights. Call it with 0 to 15 in order, from an unrolled loop.
  __device__ __forceinline__ uint32_t Take(int pair) {
    if (Grouped && pair > 0 && pair % 4 == 0) {
      widener_.SetScale(scales_[pair / 4 * groups_ / 4 * kUnitRows]);
    }
    if (kFp8 && !Ahead && pair == 8) loaded_[1] = words_[32];
    const int word = pair / Widener::kPairsPerWord;
    const uint4& quad = loaded_[word / 4];
    const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
    return widener_.Widen(words[word % 4], pair % Widener::kPairsPerWord);
  }

 private:
  using Widener = FragmentWidener<Format, Fp16>;
  static constexpr bool kFp8 = Format == Encoding::kFp8;
  static constexpr int kCodeBytes = QuantizedMatrix{.encoding = Format}.code_bytes();

  const uint4* words_;
  const uint32_t* scales_;
  int groups_;
  uint4 loaded_[2];
  Widener widener_;
};

// A block's range of K. A stage holds kUnitColumns inputs of the rows, followed by the tile's units
// for those inputs.
template <int Rows>
class QuantizedMainloop {
 public:
  // Every lane reads a stage, and compute-sanitizer's racecheck requires each such lane to arrive.
  static constexpr int kArrivalsPerWarp = 32;

  __device__ QuantizedMainloop(const Arguments& arguments, std::byte* ring, Control<Rows>& control)
      : arguments_(arguments),
        matrix_(arguments.quantized),
        ring_(ring),
        control_(control),
        first_(matrix_.units_across() * blockIdx.x / gridDim.x),
        count_(matrix_.units_across() * (blockIdx.x + 1) / gridDim.x - first_) {}

  // By one thread. Units past the matrix's end are not loaded, and their sums are dropped.
  __device__ void LoadWeights() const {
    if (is_patch()) return LoadPatch();
    const int parts = arguments_.fusion.epilogue == Epilogue::kGate ? 2 : 1;
    const int part_units = arguments_.tiling.outputs / parts / kUnitRows;
    const int all_units = matrix_.units_down() / parts;
    const int first_unit = blockIdx.z * part_units;
    const int bytes = min(part_units, all_units - first_unit) * matrix_.unit_bytes();
    // Weights that are read once should not push states and activations out of the L2 cache.
    const Reads how = gridDim.y == 1 ? Reads::kOnce : Reads::kOften;
    PipelineState state;
    PipelineState oldest;
    for (int i = 0; i < count_; ++i, state.Advance(arguments_.stages)) {
      if (i >= arguments_.stages_in_flight) {
        control_.weights_loaded[oldest.stage].wait(oldest.phase);
        oldest.Advance(arguments_.stages);
      }
      AwaitFreeStage(arguments_, control_, i, state);
      auto& loaded = control_.weights_loaded[state.stage];
      loaded.arrive_and_expect_tx(parts * bytes);
      for (int part = 0; part < parts; ++part) {
        CopyBulk(Stage(state) + kInputBytes + part * part_units * matrix_.unit_bytes(),
                 matrix_.UnitOf((part * all_units + first_unit) * kUnitRows,
                                (first_ + i) * kUnitColumns),
                 bytes, &loaded, how);
      }
    }
  }

  // By one thread.
  __device__ void LoadInputs() const {
    PipelineState state;
    for (int i = 0; i < count_; ++i, state.Advance(arguments_.stages)) {
      AwaitFreeStage(arguments_, control_, i, state);
      CopyBoxes(arguments_.in, i, blockIdx.y * Rows, Stage(state), kBoxBytes,
                control_.inputs_loaded[state.stage]);
    }
  }

  // By a warpgroup.
  template <bool Fp16>
  __device__ void Multiply(int warpgroup) const {
    const int k_slice = arguments_.k_slices > 1 ? warpgroup : 0;
    float sums[Rows / 2] = {};
    if (is_patch()) {
      SumPatch<Fp16>(k_slice, sums);
    } else if (matrix_.encoding == Encoding::kFp8) {
      Sum<Encoding::kFp8, Fp16, false>(k_slice, sums);
    } else if (matrix_.groups == 1) {
      Sum<Encoding::kInt4, Fp16, false>(k_slice, sums);
    } else {
      Sum<Encoding::kInt4, Fp16, true>(k_slice, sums);
    }
    if (arguments_.k_slices > 1) ReduceKSlices(k_slice, sums);
    StoreSumsInRing<Rows>(arguments_, sums, ring_);
  }

 private:
  static constexpr int kBoxBytes = Rows * kBoxRowBytes;
  static constexpr int kInputBytes = kBoxes * kBoxBytes;

  __device__ bool is_patch() const { return blockIdx.z >= arguments_.tiling.tiles; }

  __device__ void LoadPatch() const {
    PipelineState state;
    for (int i = 0; i < count_; ++i, state.Advance(arguments_.stages)) {
      AwaitFreeStage(arguments_, control_, i, state);
      CopyBoxes(arguments_.weight, i, (blockIdx.z - arguments_.tiling.tiles) * kWarpgroupOutputs,
                Stage(state) + kInputBytes, kPatchBoxBytes, control_.weights_loaded[state.stage]);
    }
  }

  // Loads the columns of the mainloop's step `index`, from `row` on.
  __device__ void CopyBoxes(const CUtensorMap& map, int index, int row, std::byte* to,
                            int box_bytes, cutlass::arch::ClusterTransactionBarrier& loaded) const {
    loaded.arrive_and_expect_tx(kBoxes * box_bytes);
    for (int box = 0; box < kBoxes; ++box) {
      cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&loaded),
                                   static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   to + box * box_bytes,
                                   (first_ + index) * kUnitColumns + box * kBoxColumns, row);
    }
  }

  // A patch's tile has 64 outputs. If the block has several warpgroups and one slice of K, they all
  // compute the same sums, and only those of the first are used.
  template <bool Fp16>
  __device__ __forceinline__ void SumPatch(int k_slice, float (&sums)[Rows / 2]) const {
    PipelineState state = {.stage = k_slice};
    for (int i = k_slice; i < count_; i += arguments_.k_slices, Advance(state, k_slice)) {
      const uint64_t inputs = DescribeRows(Stage(state));
      const uint64_t weights = DescribeRows(Stage(state) + kInputBytes);
      control_.weights_loaded[state.stage].wait(state.phase);
      control_.inputs_loaded[state.stage].wait(state.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kBoxes * kBoxSteps; ++step) {
        const int box = step / kBoxSteps;
        const int bytes = step % kBoxSteps * 32;
        [&]<int... I>(std::integer_sequence<int, I...>) {
          SharedWgmma<Fp16, Rows>::fma(weights + (box * kPatchBoxBytes + bytes) / 16,
                                       inputs + (box * kBoxBytes + bytes) / 16, sums[I]...);
        }(std::make_integer_sequence<int, Rows / 2>{});
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
#pragma unroll
      for (float& sum : sums) cute::warpgroup_fence_operand(sum);
      control_.consumed[state.stage].arrive();
    }
  }

  // Moves to the next stage of a slice of K. The number of stages is a multiple of `k_slices`.
  __device__ void Advance(PipelineState& state, int k_slice) const {
    state.stage += arguments_.k_slices;
    if (state.stage >= arguments_.stages) state = {k_slice, state.phase ^ 1};
  }

  // Up to kMostPipelinedRows, each box's weights are dequantised while wgmma multiplies those of
  // the box before. With more rows a warpgroup waits for each wgmma, and the other warpgroups fill
  // the gaps.
  template <Encoding Format, bool Fp16, bool Grouped>
  __device__ __forceinline__ void Sum(int k_slice, float (&sums)[Rows / 2]) const {
    constexpr bool kPipelined = Rows <= kMostPipelinedRows;
    constexpr int kGroupSteps = kPipelined ? kBoxSteps : 1;
    // A warp past the tile's end repeats its last unit.
    const auto offset_of = [&](int unit) {
      return kInputBytes +
             min(unit, arguments_.tiling.outputs / kUnitRows - 1) * matrix_.unit_bytes();
    };
    const int first_unit = (threadIdx.x - k_slice * kWarpgroupThreads) / 32 * 2;
    const int offsets[] = {offset_of(first_unit), offset_of(first_unit + 1)};
    PipelineState state = {.stage = k_slice};
    int previous = -1;
    for (int i = k_slice; i < count_; i += arguments_.k_slices, Advance(state, k_slice)) {
      control_.weights_loaded[state.stage].wait(state.phase);
      WeightRow<Format, Fp16, Grouped, kPipelined> rows[] = {
          {Stage(state) + offsets[0], matrix_.groups}, {Stage(state) + offsets[1], matrix_.groups}};
      const uint64_t inputs = DescribeRows(Stage(state));
#pragma unroll
      for (int first = 0; first < kBoxes * kBoxSteps; first += kGroupSteps) {
        uint32_t weights[kGroupSteps][4];
#pragma unroll
        for (int j = 0; j < 4 * kGroupSteps; ++j) {
          weights[j / 4][j % 4] = rows[j % 2].Take(2 * first + j / 2);
          cute::warpgroup_fence_operand(weights[j / 4][j % 4]);
        }
        if (first == 0) control_.inputs_loaded[state.stage].wait(state.phase);
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = first; step < first + kGroupSteps; ++step) {
          const uint32_t (&a)[4] = weights[step - first];
          const int offset = step / kBoxSteps * kBoxBytes + step % kBoxSteps * 32;
          [&]<int... I>(std::integer_sequence<int, I...>) {
            RegisterWgmma<Fp16, Rows>::fma(a[0], a[1], a[2], a[3], inputs + offset / 16,
                                           sums[I]...);
          }(std::make_integer_sequence<int, Rows / 2>{});
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<kPipelined ? 1 : 0>();
        if (kPipelined && first == 0 && previous >= 0) control_.consumed[previous].arrive();
      }
      if (!kPipelined) control_.consumed[state.stage].arrive();
      previous = state.stage;
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
  }

  // Adds the sums of the later slices, in order, to those of the first.
  __device__ __forceinline__ void ReduceKSlices(int k_slice, float (&sums)[Rows / 2]) const {
    const auto place = [&](int slice, int i) {
      return reinterpret_cast<float*>(ring_) + (slice * Rows / 2 + i) * kWarpgroupThreads +
             threadIdx.x % kWarpgroupThreads;
    };
    SyncWarpgroups(arguments_);  // The others may still be reading the ring.
    if (k_slice > 0) {
#pragma unroll
      for (int i = 0; i < Rows / 2; ++i) *place(k_slice, i) = sums[i];
    }
    SyncWarpgroups(arguments_);
    for (int other = 1; other < arguments_.k_slices && k_slice == 0; ++other) {
#pragma unroll
      for (int i = 0; i < Rows / 2; ++i) sums[i] += *place(other, i);
    }
  }

  __device__ std::byte* Stage(PipelineState state) const {
    return ring_ + state.stage * arguments_.stage_bytes;
  }

  const Arguments& arguments_;
  const QuantizedMatrix& matrix_;
  std::byte* const ring_;
  Control<Rows>& control_;
  const int first_;  // The block's range of K, in units.
  const int count_;
};

}  // namespace

cudaError_t LaunchQuantized(const Arguments& arguments, Queue queue) {
  return LaunchForBlockRows<QuantizedMainloop>(arguments, queue);
}

}  // namespace rondo::cuda::decode_product
