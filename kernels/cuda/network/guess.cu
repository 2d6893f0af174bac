// A block takes one run. It picks the argmax of the last pass's logits as the next guess. Then it
// writes the next pass's input: that token's embedding, followed by the last pass's hidden state.
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/network/guess.h"
#include "kernels/cuda/network/logit_row.cuh"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda {
namespace {

constexpr int kStrip = kColumnAlignment;

template <typename Element>
__global__ void __launch_bounds__(kRowThreads) Guess(const GuessArguments arguments) {
  using Io = Format<Element, kStrip>;
  const GuessedRun run = arguments.runs[blockIdx.x];
  if (arguments.passes > run.count) return;
  const int size = arguments.hidden_size;
  auto* input = reinterpret_cast<Element*>(arguments.rows.At(blockIdx.x, arguments.input));
  const auto* output = reinterpret_cast<Element*>(arguments.rows.At(blockIdx.x, arguments.output));

  int id = run.ids[0];
  if (arguments.passes > 0) {
    Key best = 0;
#pragma unroll 4
    for (int first = threadIdx.x * kStrip; first < arguments.candidates;
         first += kRowThreads * kStrip) {
      const Strip<kStrip> scores = Io::Load(output + size + first);
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
        if (first + i < arguments.candidates) best = Larger()(best, KeyOf(scores[i], first + i));
      }
    }
    id = IdOf(ReduceBlock(best, Larger()));
    if (threadIdx.x == 0) run.ids[arguments.passes] = run.guesses[arguments.passes - 1] = id;
  }

  const auto* embedding =
      reinterpret_cast<const Element*>(arguments.embedding) + int64_t{id} * size;
  for (int first = threadIdx.x * kStrip; first < size; first += kRowThreads * kStrip) {
    Strip<kStrip> hidden = {};
    if (arguments.passes > 0) {
      hidden = Io::Load(output + first);
    } else if (run.kept != nullptr) {
      hidden = Format<float, kStrip>::Load(run.kept + first);
    }
    Io::Store(Io::Load(embedding + first), input + first);
    Io::Store(hidden, input + size + first);
    Format<float, kStrip>::Store({}, arguments.residual + int64_t{size} * blockIdx.x + first);
  }
}

}  // namespace

// This launch never uses PDL, because the next pass reads keys that the last one has written.
cudaError_t LaunchGuess(const GuessArguments& arguments, cudaStream_t stream) {
  const DType dtype = arguments.rows.dtype;
  const auto kernel = dtype == DType::kFp32   ? Guess<float>
                      : dtype == DType::kBf16 ? Guess<__nv_bfloat16>
                                              : Guess<__half>;
  kernel<<<arguments.rows.count, kRowThreads, 0, stream>>>(arguments);
  return cudaGetLastError();
}

}  // namespace rondo::cuda
