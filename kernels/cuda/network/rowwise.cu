// The embedding and the RMS norms, where norm(x) = x / sqrt(mean(x²) + epsilon):
//
//   Embed      residual = scale * table[id]
//   Normalize  residual += addend_scale * addend, and then out = weight * norm(residual)
//   GatedNorm  out = weight * norm(in * f(gate)) or weight * norm(in) * f(gate), for each group
//
// Work. A team of threads takes one group of columns of one token. A thread keeps two strips in
// registers while the team sums squares. In a group too wide for that, it loads the others twice.
//
// Precision. fp32. The order of a sum depends on the group's width alone.
#include <algorithm>
#include <bit>

#include "kernels/cuda/network/launch.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kHeldStrips = 2;
constexpr int kMaxTeam = 512;
constexpr int kSmallTeamsBlock = 256;

// A team is the x dimension of a block: a part of a warp, or else whole warps and the whole block.
LaunchShape ShapeForTeams(int tokens, int groups, int strips, Queue queue) {
  const int wanted = CeilDiv(strips, kHeldStrips);
  const int team = wanted <= 32 ? static_cast<int>(std::bit_ceil<unsigned>(wanted))
                                : std::min(RoundUp(wanted, 32), kMaxTeam);
  const int teams = team <= 32 ? std::min(kSmallTeamsBlock, RoundUp(groups * team, 32)) / team : 1;
  return {.grid = dim3(tokens, CeilDiv(groups, teams)),
          .block = dim3(team, teams),
          .stream = queue.stream,
          .overlaps = queue.overlaps};
}

__device__ float SumOverTeam(float x) {
  const auto over_lanes = [](float sum, int lanes) {
    for (int lane = 1; lane < lanes; lane *= 2) sum += __shfl_xor_sync(~0U, sum, lane);
    return sum;
  };
  if (blockDim.x <= 32) return over_lanes(x, blockDim.x);
  __shared__ float of_warp[kMaxTeam / 32];
  of_warp[threadIdx.x / 32] = over_lanes(x, 32);
  __syncthreads();
  const int lane = threadIdx.x % 32;
  return over_lanes(lane < blockDim.x / 32 ? of_warp[lane] : 0, 32);
}

// Finds weight * x / rms(x) for the thread's strips in a group of `size` columns, which every
// thread of the block must do. fetch(column) loads what x_of(loaded) needs, and the results go to
// write(column, result, x, loaded). With no weight, the results are x itself.
template <typename F, typename Fetch, typename XOf, typename Write>
__device__ __forceinline__ void NormalizeGroup(int size, const float* weight, float epsilon,
                                               Fetch fetch, XOf x_of, Write write) {
  const int step = blockDim.x * F::kWidth;
  const int first = threadIdx.x * F::kWidth;
  const auto for_held = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kHeldStrips; ++i) {
      if (first + i * step < size) visit(i, first + i * step);
    }
  };
  const auto for_others = [&](auto visit) {
#pragma unroll 1
    for (int column = first + kHeldStrips * step; column < size; column += step) visit(column);
  };

  AdmitSuccessor();
  const auto weights_at = [&](int column) {
    return weight != nullptr ? F::Fp32::Load(weight + column)
                             : MakeStrip<F::kWidth>([](int) { return 1.0F; });
  };
  for_held([&](int /*i*/, int column) {
    if (weight != nullptr) PrefetchToL1(weight + column);
  });
  AwaitPredecessor();
  decltype(fetch(0)) held[kHeldStrips];
  for_held([&](int i, int column) { held[i] = fetch(column); });

  typename F::Values held_x[kHeldStrips];
  float squares = 0;
  const auto measure = [&](const F::Values& strip) {
    for (const float x : strip.values) squares += x * x;
  };
  for_held([&](int i, int /*column*/) { measure(held_x[i] = x_of(held[i])); });
  for_others([&](int column) { measure(x_of(fetch(column))); });
  const float mean = SumOverTeam(squares) / static_cast<float>(size);
  const float scale = weight != nullptr ? rsqrtf(mean + epsilon) : 1;

  const auto finish = [&](int column, const F::Values& x, const auto& loaded) {
    const auto weights = weights_at(column);
    write(column, MakeStrip<F::kWidth>([&](int i) { return x[i] * scale * weights[i]; }), x,
          loaded);
  };
  for_held([&](int i, int column) { finish(column, held_x[i], held[i]); });
  for_others([&](int column) {
    const auto loaded = fetch(column);
    finish(column, x_of(loaded), loaded);
  });
}

// The norms go from the last token to the first, and the kernels around them go the other way. So
// each kernel starts with the rows that the previous one has left in the L2 cache.
__device__ int Token() { return gridDim.x - 1 - blockIdx.x; }

template <typename F>
__global__ void __launch_bounds__(kMaxTeam) EmbedRows(const EmbedArguments arguments) {
  const auto& [dtype, table, columns, ids, tokens, scale, residual] = arguments;
  const auto* row = reinterpret_cast<const F::Element*>(table) + int64_t{ids[blockIdx.x]} * columns;
  for (int column = threadIdx.x * F::kWidth; column < columns; column += blockDim.x * F::kWidth) {
    auto values = F::Load(row + column);
#pragma unroll
    for (float& value : values.values) value *= scale;
    F::Fp32::Store(values, residual + int64_t{blockIdx.x} * columns + column);
  }
}

template <typename F>
__global__ void __launch_bounds__(kMaxTeam) NormalizeRows(const NormalizeArguments arguments) {
  const Rows& rows = arguments.rows;
  float* residual = arguments.residual + int64_t{Token()} * arguments.out.count;
  struct Loaded {
    F::Fp32::Bits residual;
    F::Bits addend;
  };
  const auto fetch = [&](int column) {
    Loaded loaded = {.residual = F::Fp32::Fetch(residual + column), .addend = {}};
    if (arguments.addend != kNoColumn) {
      loaded.addend = F::Fetch(rows.At(Token(), arguments.addend + column));
    }
    return loaded;
  };
  const auto sum_of = [&](const Loaded& loaded) {
    const auto before = F::Fp32::Widen(loaded.residual);
    const auto addend = F::Widen(loaded.addend);
    return MakeStrip<F::kWidth>(
        [&](int i) { return __fmaf_rn(arguments.addend_scale, addend[i], before[i]); });
  };
  const auto write = [&](int column, const F::Values& normalized, const F::Values& sum,
                         const Loaded& /*loaded*/) {
    F::Store(normalized, rows.At(Token(), arguments.out.first + column));
    if (arguments.addend != kNoColumn) F::Fp32::Store(sum, residual + column);
  };
  const int size = threadIdx.y == 0 ? arguments.out.count : 0;
  NormalizeGroup<F>(size, arguments.weight, arguments.epsilon, fetch, sum_of, write);
}

template <typename F, typename In>
__global__ void __launch_bounds__(kMaxTeam) GatedNormRows(const ModulateArguments arguments) {
  const Rows& rows = arguments.rows;
  const int start = (blockIdx.y * blockDim.y + threadIdx.y) * arguments.group;
  const int size = start < arguments.in.count ? arguments.group : 0;
  const bool has_gate = arguments.gate != kNoColumn;
  const bool gate_first = arguments.norm == GateNorm::kAfterGate;
  struct Loaded {
    In::Bits in;
    F::Bits gate;
  };
  const auto* in = reinterpret_cast<const In::Element*>(rows.At(Token(), arguments.in.first));
  const auto fetch = [&](int column) {
    Loaded loaded = {.in = In::Fetch(in + start + column), .gate = {}};
    if (has_gate) loaded.gate = F::Fetch(rows.At(Token(), arguments.gate + start + column));
    return loaded;
  };
  const auto gate_if = [&](bool now, const F::Values& x, const Loaded& loaded) {
    if (!now || !has_gate) return x;
    const auto gate = Activate(arguments.activation, F::Widen(loaded.gate));
    return MakeStrip<F::kWidth>([&](int i) { return x[i] * gate[i]; });
  };
  const auto x_of = [&](const Loaded& loaded) {
    return gate_if(gate_first, In::Widen(loaded.in), loaded);
  };
  const auto write = [&](int column, const F::Values& normalized, const F::Values& /*x*/,
                         const Loaded& loaded) {
    F::Store(gate_if(!gate_first, normalized, loaded),
             rows.At(Token(), arguments.out + start + column));
  };
  NormalizeGroup<F>(size, arguments.weight + start, arguments.epsilon, fetch, x_of, write);
}

}  // namespace

cudaError_t LaunchEmbed(const EmbedArguments& arguments, cudaStream_t stream) {
  return WithFormat(arguments.dtype, arguments.columns, [&]<typename F>(F /*format*/) {
    return LaunchKernel(
        EmbedRows<F>, {.grid = dim3(arguments.tokens), .block = kSmallTeamsBlock, .stream = stream},
        arguments);
  });
}

cudaError_t LaunchNormalize(const NormalizeArguments& arguments, Queue queue) {
  return WithFormat(arguments.rows.dtype, arguments.out.count, [&]<typename F>(F /*format*/) {
    return LaunchKernel(
        NormalizeRows<F>,
        ShapeForTeams(arguments.rows.count, 1, arguments.out.count / F::kWidth, queue), arguments);
  });
}

cudaError_t LaunchGatedNorm(const ModulateArguments& arguments, Queue queue) {
  const int groups = arguments.in.count / arguments.group;
  const auto launch = [&]<typename F, typename In>(F /*format*/, In /*input*/) {
    return LaunchKernel(
        GatedNormRows<F, In>,
        ShapeForTeams(arguments.rows.count, groups, arguments.group / F::kWidth, queue), arguments);
  };
  return WithModulateFormats(arguments.rows.dtype, arguments.group, arguments.fp32_in, launch);
}

}  // namespace rondo::cuda
