// Packs a checkpoint's rows into a QuantizedMatrix, and dequantises a QuantizedMatrix to dense
// rows. quantized_matrix.h has the layout.
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/mma/trade.cuh"
#include "kernels/cuda/quantized.cuh"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kUnitRows = QuantizedMatrix::kUnitRows;
constexpr int kUnitColumns = QuantizedMatrix::kUnitColumns;

// The word that a unit keeps for a weight's scale, which is zero past the matrix's last column.
__device__ uint32_t ScaleWord(const PackWeightsArguments& arguments, int64_t row, int column) {
  if (column >= arguments.matrix.columns) return 0;
  const Scales& scales = arguments.block.scales;
  const int down = static_cast<int>(scales.first_row + row) / static_cast<int>(scales.tile_rows);
  const int across = column / static_cast<int>(scales.tile_columns);
  const uint32_t scale = __float_as_uint(
      ToFloat(scales.dtype, LoadBits(scales.dtype, scales.data, down * scales.per_row + across)));
  if (arguments.matrix.encoding == Encoding::kFp8) return scale;
  const auto* words = reinterpret_cast<const uint32_t*>(scales.zero_points);
  const uint32_t zero = words == nullptr
                            ? kDefaultZeroPoint
                            : words[down / 8 * scales.per_row + across] >> (down % 8 * 4);
  return (scale & ~QuantizedMatrix::kZeroPointMask) | (zero & QuantizedMatrix::kZeroPointMask);
}

// A warp takes one row of a unit, and a lane one word of its codes and one of its scales.
__global__ void __launch_bounds__(kThreads) PackWeights(const PackWeightsArguments arguments) {
  const QuantizedMatrix& matrix = arguments.matrix;
  const int lane = threadIdx.x % 32;
  const int64_t from_row = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (from_row >= arguments.block.rows) return;
  const int row = arguments.first_row + from_row;
  const int first_column = blockIdx.y * kUnitColumns;
  const auto* codes =
      reinterpret_cast<const uint8_t*>(arguments.block.data) + from_row * arguments.row_bytes;
  auto* unit = reinterpret_cast<uint32_t*>(matrix.UnitOf(row, first_column));
  const int group_columns = kUnitColumns / matrix.groups;
  if (lane < matrix.groups) {
    const int column = first_column + lane * group_columns;
    unit[ScalePlace(matrix, row, column)] = ScaleWord(arguments, from_row, column);
  }

  const bool fp8 = matrix.encoding == Encoding::kFp8;
  const int pairs = fp8 ? 2 : 4;
  const int first = lane / 4 * pairs * 8 + lane % 4 * 2;
  if (first >= kUnitColumns) return;
  uint32_t word = 0;
  for (int i = 0; i < 2 * pairs; ++i) {
    const int column = first_column + first + i / 2 * 8 + i % 2;
    uint32_t code = 0;
    if (column < matrix.columns) {
      code = fp8 ? codes[column] : codes[column / 2] >> (column % 2 * 4) & 15;
    } else if (!fp8) {
      code = ScaleWord(arguments, from_row, column / group_columns * group_columns) &
             QuantizedMatrix::kZeroPointMask;
    }
    word |= (fp8 ? SpreadFp8(code, i / 2) : code << i / 2 * 4) << i % 2 * 16;
  }
  unit[CodePlace(matrix.encoding, row, first).word] = word;
}

// A warp takes a unit. Each lane widens one pair in every 8 columns of its row, as the decode
// product does, and then four lanes trade pairs until each has whole runs of 8.
template <Encoding Format, bool Fp16>
__global__ void __launch_bounds__(kThreads) WidenFragments(const WidenWeightsArguments arguments) {
  using Widener = FragmentWidener<Format, Fp16>;
  const QuantizedMatrix& matrix = arguments.matrix;
  const int lane = threadIdx.x % 32;
  const int first_row = (blockIdx.x * (kThreads / 32) + threadIdx.x / 32) * kUnitRows;
  if (first_row >= matrix.rows) return;
  const int row = first_row + lane / 4;
  const int first_column = blockIdx.y * kUnitColumns;
  const auto* unit = reinterpret_cast<const uint4*>(matrix.UnitOf(row, first_column));
  const uint4 low = __ldcs(unit + lane);
  const uint4 high = Format == Encoding::kFp8 ? __ldcs(unit + 32 + lane) : uint4{};
  const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    Widener widener;
    widener.SetScale(
        __ldg(reinterpret_cast<const uint32_t*>(unit) + ScalePlace(matrix, row, quarter * 32)));
    const auto widen = [&](int i) {
      const int pair = 4 * quarter + i;
      return widener.Widen(words[pair / Widener::kPairsPerWord], pair % Widener::kPairsPerWord);
    };
    uint4 run = {widen(0), widen(1), widen(2), widen(3)};
    Trade(run.x, run.y, 1);
    Trade(run.z, run.w, 1);
    Trade(run.x, run.z, 2);
    Trade(run.y, run.w, 2);
    const int column = first_column + quarter * 32 + lane % 4 * 8;
    if (row < matrix.rows && column < matrix.columns) {
      *reinterpret_cast<uint4*>(arguments.out + (int64_t{row} * matrix.columns + column) * 2) = run;
    }
  }
}

// A thread takes 8 columns of a row, and a block 16 rows of 128.
__global__ void __launch_bounds__(kThreads) WidenWeights(const WidenWeightsArguments arguments) {
  constexpr int kColumns = 8;
  constexpr int kRowThreads = kUnitColumns / kColumns;
  const QuantizedMatrix& matrix = arguments.matrix;
  const int row = blockIdx.x * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const int column = blockIdx.y * kUnitColumns + threadIdx.x % kRowThreads * kColumns;
  if (row >= matrix.rows || column >= matrix.columns) return;
  const auto* unit = reinterpret_cast<const uint32_t*>(matrix.UnitOf(row, column));
  const uint32_t scale = __ldg(unit + ScalePlace(matrix, row, column));
  const CodePlace place(matrix.encoding, row, column);
  float2 pairs[kColumns / 2];
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    // The next pair of columns is the next lane's.
    const uint32_t codes = PairOf(matrix.encoding, __ldg(unit + place.word + 4 * i), place.pair);
    pairs[i] = {WidenCode(matrix.encoding, codes, scale),
                WidenCode(matrix.encoding, codes >> 16, scale)};
  }

  const DType dtype = arguments.dtype;
  std::byte* out = arguments.out + (int64_t{row} * matrix.columns + column) * SizeOf(dtype);
  if (dtype == DType::kFp32 || matrix.columns % kColumns != 0) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float value = i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y;
      if (column + i < matrix.columns) StoreFloat(dtype, value, out, i);
    }
    return;
  }
  const auto narrow = [&](float2 pair) {
    if (dtype == DType::kFp16) {
      const __half2 halves = __float22half2_rn(pair);
      return reinterpret_cast<const uint32_t&>(halves);
    }
    const __nv_bfloat162 halves = __float22bfloat162_rn(pair);
    return reinterpret_cast<const uint32_t&>(halves);
  };
  *reinterpret_cast<uint4*>(out) = {narrow(pairs[0]), narrow(pairs[1]), narrow(pairs[2]),
                                    narrow(pairs[3])};
}

}  // namespace

cudaError_t LaunchPackWeights(const PackWeightsArguments& arguments, cudaStream_t stream) {
  const dim3 grid(CeilDiv(arguments.block.rows, kThreads / 32), arguments.matrix.units_across());
  PackWeights<<<grid, kThreads, 0, stream>>>(arguments);
  return cudaGetLastError();
}

cudaError_t LaunchWidenWeights(const WidenWeightsArguments& arguments, cudaStream_t stream) {
  using enum Encoding;
  const QuantizedMatrix& matrix = arguments.matrix;
  if (!matrix.has_fragments || arguments.dtype == DType::kFp32 || matrix.columns % 8 != 0) {
    const dim3 grid(CeilDiv(matrix.rows, 2 * kUnitRows), matrix.units_across());
    WidenWeights<<<grid, kThreads, 0, stream>>>(arguments);
    return cudaGetLastError();
  }
  const bool fp16 = arguments.dtype == DType::kFp16;
  auto* kernel = fp16 ? WidenFragments<kFp8, true> : WidenFragments<kFp8, false>;
  if (matrix.encoding == kInt4)
    kernel = fp16 ? WidenFragments<kInt4, true> : WidenFragments<kInt4, false>;
  const dim3 grid(CeilDiv(matrix.units_down(), kThreads / 32), matrix.units_across());
  kernel<<<grid, kThreads, 0, stream>>>(arguments);
  return cudaGetLastError();
}

}  // namespace rondo::cuda
