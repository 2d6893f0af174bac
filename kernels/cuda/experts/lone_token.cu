// The experts' two GEMMs on Hopper for a batch of one token, where a kernel's latency costs more
// than its work. So no kernel routes or sorts beforehand: choice j simply has position j.
//
// Work. A block takes one band (panels.h) of one choice. Its last warp is the producer: it finds
// that choice's expert from the router's logits, and streams the band's panels through a ring of
// stages. The other four hold the token's whole input in shared memory, and multiply.
//
// Precision. The sums have the same bits as those of hopper.cuh.
#include <algorithm>

#include "cutlass/arch/barrier.h"
#include "kernels/cuda/experts/fragments.cuh"
#include "kernels/cuda/experts/routing.cuh"
#include "kernels/cuda/mma/pipeline_state.cuh"
#include "kernels/cuda/mma/warpgroup.cuh"
#include "kernels/cuda/overlap.cuh"

namespace rondo::cuda::experts {
namespace {

constexpr int kLoneThreads = kBandThreads + 32;
constexpr int kMostBlocksPerSm = 5;
constexpr int kMostStages = 16;
constexpr int kMostInputBytes = 16 << 10;

struct LoneArguments {
  RouteArguments route;
  ProductArguments product;
  // Otherwise it is the down GEMM. That starts only after the up GEMM has waited for the logits, so
  // it reads them without a wait.
  bool is_up;
  int stages;
};

// The input's size in shared memory, where zeros pad it to a whole number of panels.
constexpr int InputBytes(const PanelLayout& layout) {
  return layout.steps() * PanelColumns(layout.encoding) * 2;
}

// A block's dynamic shared memory has the input, and then the stages of this ring.
struct Ring {
  using Loaded = cutlass::arch::ClusterTransactionBarrier;
  using Consumed = cutlass::arch::ClusterBarrier;

  uint64_t loaded[kMostStages];
  uint64_t consumed[kMostStages];
};

// The shared expert's blocks come first, since they can load before the logits are ready.
__device__ __forceinline__ int BlockChoice() { return gridDim.y - 1 - blockIdx.y; }

// By a warp. It stops at the block's own choice, so the first choices start to load sooner.
__device__ __forceinline__ int FindExpert(const LoneArguments& arguments) {
  const RouteArguments& route = arguments.route;
  int expert = route.routing.experts;
  if (BlockChoice() == route.routing.chosen) return expert;
  // The up GEMM makes a first pass before its wait, only to warm the instruction cache. The logits
  // are not ready then, and the result is dropped.
#pragma unroll 1
  for (int pass = arguments.is_up ? 0 : 1; pass < 2; ++pass) {
    if (pass == 1 && arguments.is_up) AwaitResults();
    Candidates<kMaxFastExperts / 32> candidates(route.routing, LogitsOf(route, 0), route.bias);
    for (int i = 0; i <= pass * BlockChoice(); ++i) expert = candidates.TakeBest().expert;
  }
  return expert;
}

// By the last warp.
__device__ __forceinline__ void LoadPanels(const LoneArguments& arguments, Ring& ring,
                                           std::byte* stages) {
  const ExpertPanels& weights = arguments.product.weights;
  const int steps = weights.layout.steps();
  const int bytes = weights.layout.panel_bytes();
  const int64_t band = FindExpert(arguments) * gridDim.x + blockIdx.x;
  PipelineState state;
  for (int step = 0; step < steps && Lane() == 0; ++step, state.Advance(arguments.stages)) {
    Ring::Consumed::wait(&ring.consumed[state.stage], state.phase ^ 1);
    Ring::Loaded::arrive_and_expect_tx(&ring.loaded[state.stage], bytes);
    CopyBulk(stages + state.stage * bytes, weights.data + (band * steps + step) * bytes, bytes,
             &ring.loaded[state.stage], Reads::kOnce);
  }
  __syncwarp();
}

// By a warp, for Combine.
__device__ __forceinline__ void StoreChoices(const RouteArguments& route) {
  const Routed routed = RouteToken<kMaxFastExperts / 32>(route, 0);
  if (Lane() >= route.routing.all_chosen()) return;
  route.choices[Lane()] = {routed.expert == Choice::kNone ? Choice::kNone : Lane(), routed.weight};
}

// By the multiplying warps.
__device__ __forceinline__ void LoadInput(const LoneArguments& arguments, std::byte* to) {
  const ProductArguments& product = arguments.product;
  const int bytes = product.weights.layout.inputs * 2;
  const int row = arguments.is_up ? 0 : BlockChoice();
  const bool normalizes = arguments.is_up && arguments.route.input_norm.rows > 0;
  if (normalizes) FinishNorm(arguments.route.input_norm, 0, threadIdx.x, kBandThreads, to);
  for (int offset = (normalizes ? bytes : 0) + threadIdx.x * 16;
       offset < InputBytes(product.weights.layout); offset += kBandThreads * 16) {
    InputPiece(offset, bytes)
        .CopyIf(true, SharedAddress(to + offset), product.in, row, product.in_row_bytes);
  }
  CommitCopies();
  WaitCopies<0>();
  asm volatile("bar.sync 1, %0;" ::"n"(kBandThreads) : "memory");
}

// By the multiplying warps. All eight tokens of an MMA are the one token.
template <typename Element, Encoding Codes>
__device__ __forceinline__ void MultiplyBand(const LoneArguments& arguments, Ring& ring,
                                             const Element* input, const std::byte* stages) {
  const PanelLayout& layout = arguments.product.weights.layout;
  float sums[4] = {};
  PipelineState state;
  const auto await_panel = [&] {
    const int stage = state.stage;
    Ring::Loaded::wait(&ring.loaded[stage], state.phase);
    state.Advance(arguments.stages);
    return stage;
  };
  const auto multiply = [&](int stage) {
    MultiplyPanel<Element, Codes, 8>(
        layout, stages + stage * layout.panel_bytes(), 8,
        [&](int /*token*/, int column) { return input + column; }, sums);
    input += PanelColumns(Codes);
  };
  // With two panels at a time, a warp has work to do while it waits for shared memory.
  for (int left = layout.steps(); left > 1; left -= 2) {
    const int first = await_panel();
    const int second = await_panel();
    multiply(first);
    multiply(second);
    Ring::Consumed::arrive(&ring.consumed[first]);
    Ring::Consumed::arrive(&ring.consumed[second]);
  }
  if (layout.steps() % 2 != 0) multiply(await_panel());
  StoreSums<Element, 8>(arguments.product, {.first = BlockChoice(), .count = 1}, blockIdx.x,
                        threadIdx.x, sums);
}

template <typename Element, Encoding Codes>
__global__ void __launch_bounds__(kLoneThreads, kMostBlocksPerSm)
    LoneTokenProduct(const __grid_constant__ LoneArguments arguments) {
  extern __shared__ __align__(16) std::byte input[];
  __shared__ Ring ring;
  std::byte* const stages = input + InputBytes(arguments.product.weights.layout);
  if (threadIdx.x < arguments.stages) {
    Ring::Loaded::init(&ring.loaded[threadIdx.x], 1);
    Ring::Consumed::init(&ring.consumed[threadIdx.x], kBandThreads);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();

  if (threadIdx.x < kBandThreads) {
    AwaitPredecessor();
    LoadInput(arguments, input);
    MultiplyBand<Element, Codes>(arguments, ring, reinterpret_cast<Element*>(input), stages);
  } else {
    LoadPanels(arguments, ring, stages);
    AwaitResults();
    if (arguments.is_up && blockIdx.x == 0 && blockIdx.y == 0) StoreChoices(arguments.route);
  }
}

cudaError_t LaunchLoneProduct(const RouteArguments& route, const ProductArguments& product,
                              bool is_up, const Gpu& gpu, Queue queue) {
  // The rings are made large enough to fill the GPU's shared memory, which spreads the blocks
  // evenly. Smaller blocks would crowd onto the multiprocessors that the previous kernels leave
  // first.
  constexpr int kBytesPerSm = 212 << 10;
  const PanelLayout& layout = product.weights.layout;
  const dim3 grid(layout.bands(), route.routing.all_chosen());
  const int per_sm = std::min(CeilDiv<int>(grid.x * grid.y, gpu.multiprocessors), kMostBlocksPerSm);
  const int stages = std::min({(kBytesPerSm / per_sm - InputBytes(layout)) / layout.panel_bytes(),
                               layout.steps(), kMostStages});
  return WithEncoding(product, [&]<Encoding Codes>() {
    auto* kernel = layout.dtype == DType::kBf16 ? LoneTokenProduct<__nv_bfloat16, Codes>
                                                : LoneTokenProduct<__half, Codes>;
    const cudaError_t error = SetSharedLimit(kernel, kBytesPerSm);
    if (error != cudaSuccess) return error;
    return LaunchKernel(
        kernel,
        {.grid = grid,
         .block = kLoneThreads,
         .shared_bytes = static_cast<size_t>(InputBytes(layout) + stages * layout.panel_bytes()),
         .stream = queue.stream,
         .overlaps = queue.overlaps},
        LoneArguments{route, product, is_up, stages});
  });
}

}  // namespace

// An input of at most kMostInputBytes leaves room for the two stages that MultiplyBand needs.
bool SuitsLoneToken(const RouteArguments& route, const ProductArguments& up,
                    const ProductArguments& down) {
  return route.logits.count == 1 && route.tile_size != kPortableTile &&
         route.routing.experts <= kMaxFastExperts &&
         std::max(InputBytes(up.weights.layout), InputBytes(down.weights.layout)) <=
             kMostInputBytes;
}

cudaError_t LaunchLoneToken(const RouteArguments& route, const ProductArguments& up,
                            const ProductArguments& down, const Gpu& gpu, Queue queue) {
  const cudaError_t error = LaunchLoneProduct(route, up, /*is_up=*/true, gpu, queue);
  return error == cudaSuccess ? LaunchLoneProduct(route, down, /*is_up=*/false, gpu, queue) : error;
}

}  // namespace rondo::cuda::experts
