// The elementwise stages of a network:
//
//   Gate        out = in * f(gate)
//   Scale       x = x * factors[column]
//   LogSigmoid  x = max(scale * log(sigmoid(x)), least)
//
// A thread takes one strip (strip.cuh) of one row, and computes in fp32.
#include "kernels/cuda/network/launch.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/strip.cuh"
#include "kernels/gates.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 256;

// Waits for the previous kernel, and calls visit(row, column) if the thread has a strip.
template <typename F, typename Visit>
__device__ __forceinline__ void WithStrip(int columns, Visit visit) {
  AdmitSuccessor();
  const unsigned blocks = CeilDiv(columns, kThreads * F::kWidth);  // For each row.
  const int row = blockIdx.x / blocks;
  const int column = (blockIdx.x % blocks * kThreads + threadIdx.x) * F::kWidth;
  AwaitPredecessor();
  if (column < columns) visit(row, column);
}

template <typename F>
LaunchShape StripsOf(const Rows& rows, int columns, Queue queue) {
  return {.grid = dim3(rows.count * CeilDiv(columns, kThreads * F::kWidth)),
          .block = kThreads,
          .stream = queue.stream,
          .overlaps = queue.overlaps};
}

template <typename F, typename In>
__global__ void __launch_bounds__(kThreads) GateStrips(const ModulateArguments arguments) {
  const Rows& rows = arguments.rows;
  WithStrip<F>(arguments.in.count, [&](int row, int column) {
    const auto in =
        In::Fetch(rows.At(row, arguments.in.first) + column * sizeof(typename In::Element));
    auto gate = MakeStrip<F::kWidth>([](int) { return 1.0F; });
    if (arguments.gate != kNoColumn) {
      gate = Activate(arguments.activation, F::Load(rows.At(row, arguments.gate + column)));
    }
    const auto x = In::Widen(in);
    F::Store(MakeStrip<F::kWidth>([&](int i) { return x[i] * gate[i]; }),
             rows.At(row, arguments.out + column));
  });
}

template <typename F>
__global__ void __launch_bounds__(kThreads)
    ScaleStrips(const Rows rows, const Columns columns, const float* factors) {
  WithStrip<F>(columns.count, [&](int row, int column) {
    std::byte* place = rows.At(row, columns.first + column);
    const auto x = F::Load(place);
    const auto factor = F::Fp32::Load(factors + column);
    F::Store(MakeStrip<F::kWidth>([&](int i) { return x[i] * factor[i]; }), place);
  });
}

template <typename F>
__global__ void __launch_bounds__(kThreads)
    LogSigmoidStrips(const Rows rows, const LogSigmoid stage) {
  WithStrip<F>(stage.columns.count, [&](int row, int column) {
    std::byte* place = rows.At(row, stage.columns.first + column);
    const auto x = F::Load(place);
    F::Store(MakeStrip<F::kWidth>(
                 [&](int i) { return fmaxf(-stage.scale * Softplus(-x[i]), stage.least); }),
             place);
  });
}

}  // namespace

cudaError_t LaunchGate(const ModulateArguments& arguments, Queue queue) {
  const int columns = arguments.in.count;
  const auto launch = [&]<typename F, typename In>(F /*format*/, In /*input*/) {
    return LaunchKernel(GateStrips<F, In>, StripsOf<F>(arguments.rows, columns, queue), arguments);
  };
  return WithModulateFormats(arguments.rows.dtype, columns, arguments.fp32_in, launch);
}

cudaError_t LaunchScale(const Rows& rows, Columns columns, const float* factors, Queue queue) {
  return WithFormat(rows.dtype, columns.count, [&]<typename F>(F /*format*/) {
    return LaunchKernel(ScaleStrips<F>, StripsOf<F>(rows, columns.count, queue), rows, columns,
                        factors);
  });
}

cudaError_t LaunchLogSigmoid(const Rows& rows, const LogSigmoid& stage, Queue queue) {
  return WithFormat(rows.dtype, stage.columns.count, [&]<typename F>(F /*format*/) {
    return LaunchKernel(LogSigmoidStrips<F>, StripsOf<F>(rows, stage.columns.count, queue), rows,
                        stage);
  });
}

}  // namespace rondo::cuda
