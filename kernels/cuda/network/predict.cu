// From a row of logits to a log-probability or a sampled token, as kernels/readout.h defines them.
//
// Work. One kernel summarises the parts of every row, spread over the GPU. In a second, a block
// takes one row and joins its summaries, which settles a greedy choice. To draw a token it passes
// over the row several times. Nothing is sorted: top_k and top_p are both thresholds, found by
// bisection.
//
// Precision. fp32, with every sum in a fixed order, so a seed always gives the same token.
#include <cfloat>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/network/launch.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 512;

// The combination of every thread's value, in every thread.
template <typename T, typename Combine>
__device__ T OverBlock(const T& value, Combine combine) {
  constexpr int kWarps = kThreads / 32;
  using Reduce = cub::WarpReduce<T>;
  __shared__ typename Reduce::TempStorage storage[kWarps];
  __shared__ T of_warp[kWarps];
  __shared__ T result;
  const int warp = threadIdx.x / 32;
  const T combined = Reduce(storage[warp]).Reduce(value, combine);
  if (threadIdx.x % 32 == 0) of_warp[warp] = combined;
  __syncthreads();
  if (warp == 0) {
    const T all = Reduce(storage[0]).Reduce(of_warp[threadIdx.x % kWarps], combine, kWarps);
    if (threadIdx.x == 0) result = all;
  }
  __syncthreads();
  return result;
}

// fmaxf also turns NaN into the least float.
__device__ float Finite(float logit) { return fminf(fmaxf(logit, -FLT_MAX), FLT_MAX); }

// Calls visit(id, logit) for the thread's share of the ids from `first` to just before `end`.
template <typename Visit>
__device__ void ForEachLogit(const float* row, int first, int end, Visit visit) {
#pragma unroll 4
  for (int id = first + threadIdx.x * 4; id < end; id += kThreads * 4) {
    const float4 quad = *reinterpret_cast<const float4*>(row + id);
    const float logits[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (id + i < end) visit(id + i, Finite(logits[i]));
    }
  }
}

// Joins the summaries that each thread gives to `visit` in for_each(visit). The masses take a
// second pass, once the largest logit is known.
template <typename ForEach>
__device__ LogitSummary JoinOverBlock(ForEach for_each) {
  const auto join = [](const LogitSummary& a, const LogitSummary& b) -> LogitSummary {
    const bool second = b.largest > a.largest || (b.largest == a.largest && b.best < a.best);
    return {fminf(a.least, b.least), second ? b.largest : a.largest, second ? b.best : a.best};
  };
  LogitSummary all = {.least = FLT_MAX, .largest = -FLT_MAX, .best = 0};
  for_each([&](const LogitSummary& part) { all = join(all, part); });
  all = OverBlock(all, join);
  float mass = 0;
  for_each(
      [&](const LogitSummary& part) { mass += part.mass * __expf(part.largest - all.largest); });
  all.mass = OverBlock(mass, [](float a, float b) { return a + b; });
  return all;
}

// Every thread of the block calls each method, and gets the same result.
class Logits {
 public:
  __device__ Logits(const float* row, int size, const LogitSummary& summary)
      : row_(row), size_(size), summary_(summary) {}

  __device__ float LogProbability(int id) const {
    return At(id) - summary_.largest - logf(summary_.mass);
  }

  __device__ int Sample(const Sampling& sampling) const {
    if (sampling.temperature == 0) return summary_.best;
    const Weight weight = {this, sampling.temperature};
    float least = summary_.least;
    if (sampling.top_k > 0 && sampling.top_k < size_) {
      least = Threshold(least, static_cast<float>(sampling.top_k), [](float) { return 1.0F; });
    }
    if (sampling.top_p < 1) {
      least = Threshold(least, sampling.top_p * Divide(least, weight).mass, weight);
    }
    return Draw(least, sampling.uniform, weight);
  }

 private:
  struct Weight {
    __device__ float operator()(float logit) const {
      return __expf((logit - logits->summary_.largest) / temperature);
    }

    const Logits* logits;
    float temperature;
  };

  // The logits on either side of a threshold.
  struct Division {
    float mass;  // Of those kept.
    float least_kept;
    float largest_dropped;
  };

  __device__ float At(int id) const { return Finite(row_[id]); }

  template <typename MassOf>
  __device__ Division Divide(float threshold, MassOf mass_of) const {
    Division mine = {.mass = 0, .least_kept = FLT_MAX, .largest_dropped = -FLT_MAX};
    ForEachLogit(row_, 0, size_, [&](int /*id*/, float logit) {
      if (logit >= threshold) {
        mine.mass += mass_of(logit);
        mine.least_kept = fminf(mine.least_kept, logit);
      } else {
        mine.largest_dropped = fmaxf(mine.largest_dropped, logit);
      }
    });
    return OverBlock(mine, [](const Division& a, const Division& b) -> Division {
      return {a.mass + b.mass, fminf(a.least_kept, b.least_kept),
              fmaxf(a.largest_dropped, b.largest_dropped)};
    });
  }

  // The largest logit, from `low` up, that keeps at least `mass`. Both ends always move to a logit,
  // so the search ends as soon as it has told two neighbours apart.
  template <typename MassOf>
  __device__ float Threshold(float low, float mass, MassOf mass_of) const {
    for (float high = summary_.largest; low < high;) {
      const float middle = low / 2 + high / 2;
      const Division division = Divide(middle > low ? middle : high, mass_of);
      if (division.mass >= mass) {
        low = division.least_kept;
      } else {
        high = division.largest_dropped;
      }
    }
    return low;
  }

  // Cuts the ids into a run for each thread, and keeps the run in which the running sum passes the
  // mark, until one id is left. Should rounding leave no such run, the best token serves.
  __device__ int Draw(float least, float uniform, Weight weight) const {
    using Scan = cub::BlockScan<float, kThreads>;
    __shared__ Scan::TempStorage storage;
    __shared__ float sums_before[kThreads];
    int first = 0;
    float mark = 0;
    for (int count = size_; count > 1;) {
      const int length = CeilDiv(count, kThreads);
      const float sum = SumRuns(first, first + count, length, least, weight);
      float before = 0;
      float total = 0;
      Scan(storage).ExclusiveSum(sum, before, total);
      sums_before[threadIdx.x] = before;
      if (count == size_) mark = uniform * total;
      const int run = OverBlock<int>(sum > 0 && before + sum > mark ? threadIdx.x : kThreads,
                                     [](int a, int b) { return min(a, b); });
      if (run == kThreads) return summary_.best;
      mark -= sums_before[run];
      first += run * length;
      count = min(length, count - run * length);
      __syncthreads();
    }
    return first;
  }

  // Gives thread i the kept weight of the i-th run of `length` ids. A warp reads each run together.
  __device__ float SumRuns(int first, int end, int length, float least, Weight weight) const {
    const int lane = threadIdx.x % 32;
    float mine = 0;
    for (int run = 0; run < 32; ++run) {
      const int start = first + (threadIdx.x - lane + run) * length;
      float sum = 0;
#pragma unroll 8
      for (int id = start + lane; id < min(start + length, end); id += 32) {
        const float logit = At(id);
        sum += logit >= least ? weight(logit) : 0;
      }
      for (int lanes = 1; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
      if (run == lane) mine = sum;
    }
    return mine;
  }

  const float* row_;
  int size_;
  LogitSummary summary_;
};

__host__ __device__ int PartsOf(const PredictArguments& arguments) {
  return CeilDiv(arguments.vocabulary, LogitSummary::kLogits);
}

__global__ void __launch_bounds__(kThreads, 3) Summarize(const PredictArguments arguments) {
  AwaitPredecessor();
  const float* row = arguments.logits + blockIdx.y * arguments.stride;
  const int first = blockIdx.x * LogitSummary::kLogits;
  const int end = min(first + LogitSummary::kLogits, arguments.vocabulary);
  const LogitSummary summary = JoinOverBlock([&](auto visit) {
    ForEachLogit(row, first, end, [&](int id, float logit) { visit({logit, logit, id, 1}); });
  });
  if (threadIdx.x == 0) arguments.summaries[blockIdx.y * gridDim.x + blockIdx.x] = summary;
}

__global__ void __launch_bounds__(kThreads, 1) Predict(const PredictArguments arguments) {
  const Prediction prediction = arguments.predictions[blockIdx.x];
  AwaitPredecessor();
  const float* row = arguments.logits + blockIdx.x * arguments.stride;
  auto* floats = reinterpret_cast<float*>(prediction.output);
  if (prediction.kind == Prediction::Kind::kLogits) {
#pragma unroll 8
    for (int id = threadIdx.x; id < arguments.vocabulary; id += kThreads)
      floats[id] = __ldg(row + id);
    return;
  }

  const int parts = PartsOf(arguments);
  const Logits logits(row, arguments.vocabulary, JoinOverBlock([&](auto visit) {
                        for (int part = threadIdx.x; part < parts; part += kThreads) {
                          visit(arguments.summaries[blockIdx.x * parts + part]);
                        }
                      }));
  const bool samples = prediction.kind == Prediction::Kind::kSample;
  const int id = samples ? logits.Sample(prediction.sampling) : *prediction.id;
  const float log_probability = logits.LogProbability(id);
  if (threadIdx.x > 0) return;
  if (samples) {
    *prediction.id = id;
    *reinterpret_cast<SampledToken*>(prediction.output) = {id, log_probability};
  } else {
    *floats = log_probability;
  }
}

__global__ void __launch_bounds__(kThreads) Gather(const Prediction* predictions, const Rows from,
                                                   const Columns columns, const Rows hidden) {
  AdmitSuccessor();
  const float* kept = predictions[blockIdx.y].kept;
  const int row = predictions[blockIdx.y].row;
  const int column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= columns.count) return;
  float value = kept != nullptr ? kept[column] : 0;
  if (row != Prediction::kNoRow) {
    value = ToFloat(from.dtype, LoadBits(from.dtype, from.At(row, columns.first), column));
  }
  StoreFloat(hidden.dtype, value, hidden.At(blockIdx.y, 0), column);
}

}  // namespace

cudaError_t LaunchGather(const Prediction* predictions, const Rows& from, Columns columns,
                         const Rows& hidden, cudaStream_t stream) {
  const dim3 grid(CeilDiv(columns.count, kThreads), hidden.count);
  Gather<<<grid, kThreads, 0, stream>>>(predictions, from, columns, hidden);
  return cudaGetLastError();
}

cudaError_t LaunchPredict(const PredictArguments& arguments, Queue queue) {
  const auto shape = [&](dim3 grid) -> LaunchShape {
    return {.grid = grid, .block = kThreads, .stream = queue.stream, .overlaps = queue.overlaps};
  };
  const cudaError_t error =
      LaunchKernel(Summarize, shape(dim3(PartsOf(arguments), arguments.count)), arguments);
  return error == cudaSuccess ? LaunchKernel(Predict, shape(arguments.count), arguments) : error;
}

}  // namespace rondo::cuda
