// The experts' grouped GEMM (see hopper.cuh) on any GPU from sm_80 up, and on every GPU in fp32.
//
// Work. A block takes one band (panels.h) of one tile. For each panel it gathers the tokens' inputs
// into shared memory, while its threads read their weights straight from global memory. 16-bit
// elements go to the tensor cores, and fp32 ones to FMAs.
//
// Precision. Each sum is fp32, and runs through its columns in one fixed order.
#include "kernels/cuda/experts/fragments.cuh"

namespace rondo::cuda::experts {
namespace {

constexpr int kTileSums = kPortableTile / 2;

// The padding avoids bank conflicts.
template <typename Element, Encoding Codes>
using Inputs = Element[kPortableTile][PanelColumns(Codes) + 16 / sizeof(Element)];

template <Encoding Codes>
__device__ __forceinline__ float2 Fp32Item(const Slab<float, Codes>& codes, int item,
                                           uint32_t scale_word) {
  if constexpr (Codes == Encoding::kFloat) {
    return {__uint_as_float(codes.words[2 * item]), __uint_as_float(codes.words[2 * item + 1])};
  } else {
    constexpr int kPairs = Codes == Encoding::kFp8 ? 2 : 4;  // Of a word.
    const uint32_t bits = PairOf(Codes, codes.words[item / kPairs], item % kPairs);
    return {WidenCode(Codes, bits, scale_word), WidenCode(Codes, bits >> 16, scale_word)};
  }
}

// A thread reads the weights of all four threads of its pair, so that its sums lie as an MMA's do.
template <Encoding Codes>
__device__ void MultiplyFp32(const PanelLayout& layout, const std::byte* panel,
                             const Inputs<float, Codes>& inputs, int tokens, float* sums) {
  using SlabCodes = Slab<float, Codes>;
  const int pair = threadIdx.x / 4;
#pragma unroll 1
  for (int part = 0; part < 4 * SlabCodes::kPerPanel; ++part) {
    const int slab = part / 4;
    const SlabCodes codes = SlabCodes::Load(panel, slab, pair * 4 + part % 4);
    uint2 scales = {};
    if constexpr (Codes != Encoding::kFloat)
      scales = LoadScales<SlabCodes>(layout, panel, slab, pair);
#pragma unroll
    for (int i = 0; i < kTileSums / 2; ++i) {
      if (i / 2 * 8 >= tokens) break;
      const float* x = &inputs[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2][slab * kSlabColumns];
#pragma unroll
      for (int item = 0; item < kSlabItems; ++item) {
        const float2 weights = Fp32Item(codes, item, item % 2 == 0 ? scales.x : scales.y);
        const float2 in = *reinterpret_cast<const float2*>(x + item / 2 * 8 + part % 4 * 2);
        float& sum = sums[i / 2 * 4 + item % 2 * 2 + i % 2];
        sum = fmaf(weights.y, in.y, fmaf(weights.x, in.x, sum));
      }
    }
  }
}

template <typename Element, Encoding Codes>
__global__ void __launch_bounds__(kBandThreads, 3)
    PortableProduct(const ProductArguments arguments) {
  constexpr int kStepBytes = PanelColumns(Codes) * sizeof(Element);
  constexpr int kPieces = kStepBytes / 16;
  __shared__ __align__(16) Inputs<Element, Codes> inputs;
  __shared__ int rows[kPortableTile];

  AwaitPredecessor();
  const PanelLayout& layout = arguments.weights.layout;
  const int band = blockIdx.x % layout.bands();
  const Tile tile = LoadTile(arguments, blockIdx.x / layout.bands());
  if (tile.count == 0) return;
  if (threadIdx.x < tile.count) rows[threadIdx.x] = InputRow(arguments, tile.first + threadIdx.x);

  const std::byte* panel = arguments.weights.data + (int64_t{tile.expert} * layout.bands() + band) *
                                                        layout.steps() * layout.panel_bytes();
  const std::byte* in = arguments.in + tile.expert * arguments.in_head_bytes;
  float sums[kTileSums] = {};
  for (int step = 0; step < layout.steps(); ++step, panel += layout.panel_bytes()) {
    __syncthreads();
    const int offset = threadIdx.x % kPieces * 16;
    const InputPiece piece(step * kStepBytes + offset, layout.inputs * sizeof(Element));
    for (int token = threadIdx.x / kPieces; token < tile.count; token += kBandThreads / kPieces) {
      piece.CopyIf(true, SharedAddress(inputs[token]) + offset, in, rows[token],
                   arguments.in_row_bytes);
    }
    CommitCopies();
    WaitCopies<0>();
    __syncthreads();
    if constexpr (std::is_same_v<Element, float>) {
      MultiplyFp32<Codes>(layout, panel, inputs, tile.count, sums);
    } else {
      MultiplyPanel<Element, Codes, kPortableTile>(
          layout, panel, tile.count, [&](int token, int column) { return &inputs[token][column]; },
          sums);
    }
  }
  StoreSums<Element, kPortableTile>(arguments, tile, band, threadIdx.x, sums);
}

}  // namespace

cudaError_t LaunchPortableProduct(const ProductArguments& arguments, Queue queue) {
  const PanelLayout& layout = arguments.weights.layout;
  return WithEncoding(arguments, [&]<Encoding Codes>() {
    auto* kernel = PortableProduct<float, Codes>;
    if (layout.dtype == DType::kBf16) kernel = PortableProduct<__nv_bfloat16, Codes>;
    if (layout.dtype == DType::kFp16) kernel = PortableProduct<__half, Codes>;
    return LaunchKernel(kernel,
                        {.grid = dim3(arguments.most_tiles * layout.bands()),
                         .block = kBandThreads,
                         .stream = queue.stream,
                         .overlaps = queue.overlaps},
                        arguments);
  });
}

}  // namespace rondo::cuda::experts
