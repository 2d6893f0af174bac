// From a row of logits to log-probabilities and a drawn token, as kernels/readout.h defines them.
//
// Work. The head's GEMM summarises every row, or else SummarizeRows does. Then a block takes one
// row and reduces its summaries, which is all that a greedy choice needs. logit_row.cuh has the
// filters. A draw with rules applies them to a copy of its row, because log-probabilities come from
// the unchanged logits.
//
// Precision. fp32, with every sum exact or in a fixed order, so a seed always gives the same token.
#include <cfloat>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/network/logit_row.cuh"
#include "kernels/cuda/network/predict.h"
#include "kernels/cuda/overlap.cuh"
#include "kernels/penalties.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 256;  // Of the kernels that spread a row over blocks.

__global__ void __launch_bounds__(kThreads) Gather(const Prediction* predictions, const Rows from,
                                                   const Columns columns, const Rows hidden) {
  AwaitPredecessor();
  const auto [kept, row] = predictions[blockIdx.y].source;
  const int column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= columns.count) return;
  float value = kept != nullptr ? kept[column] : 0;
  if (row != HiddenSource::kNoRow) {
    value = ToFloat(from.dtype, LoadBits(from.dtype, from.At(row, columns.first), column));
  }
  StoreFloat(hidden.dtype, value, hidden.At(blockIdx.y, 0), column);
}

__global__ void __launch_bounds__(kThreads) SummarizeRows(const Logits logits) {
  AwaitPredecessor();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int first = index * LogitSummary::kLogits;
  if (first >= logits.vocabulary) return;
  const float* row = logits.data + blockIdx.y * logits.stride + first;
  logits.SummariesOf(blockIdx.y)[index] =
      Summarize(first, logits.vocabulary, [&](int offset) { return LoadQuad(row + offset); });
}

// Calls visit(element) in some thread of a row's block, and then waits for them all.
template <typename T, typename Visit>
__device__ void ForEachOf(std::span<const T> list, Visit visit) {
  for (size_t i = threadIdx.x; i < list.size(); i += kRowThreads) visit(list.data()[i]);
  __syncthreads();
}

// Penalises the tokens in `rules.seen`, and those that this batch has drawn since that list was
// made.
__device__ void Penalize(const Prediction& prediction, const LogitRules& rules, float* row) {
  const int32_t* recent = prediction.id - rules.drawn_since;
  __shared__ bool done[kMaxDecodeTokens];  // Whether each recent token has been penalised.
  if (threadIdx.x < kMaxDecodeTokens) done[threadIdx.x] = false;
  __syncthreads();
  const auto penalize = [&](SeenToken token) {
    for (int i = 0; i < rules.drawn_since; ++i) {
      if (recent[i] != token.id) continue;
      ++token.times_drawn;
      done[i] = true;
    }
    row[token.id] = Penalized(row[token.id], token.times_drawn, prediction.sampling);
  };
  ForEachOf(rules.seen, penalize);
  for (int i = 0; threadIdx.x == 0 && i < rules.drawn_since; ++i) {
    if (!done[i]) penalize({recent[i], 0});
  }
  __syncthreads();
}

// Copies the logits to `row`, and applies step 1 of Sampling to the copy.
__device__ LogitRow ApplyRules(const Prediction& prediction, const LogitRules& rules,
                               const Parts& logits, float* row) {
#pragma unroll 4
  for (int id = threadIdx.x * 4; id < logits.vocabulary; id += kRowThreads * 4) {
    *reinterpret_cast<float4*>(row + id) = __ldcg(reinterpret_cast<const float4*>(logits.row + id));
  }
  __syncthreads();
  ForEachOf(rules.biases, [&](LogitBias bias) { row[bias.id] = Biased(row[bias.id], bias.bias); });
  if (HasPenalties(prediction.sampling)) Penalize(prediction, rules, row);
  ForEachOf(rules.banned, [&](int32_t id) { atomicExch(row + id, -INFINITY); });  // Ids may repeat.

  const Parts parts(row, logits.vocabulary);
  Key mine = 0;
#pragma unroll 1
  for (int lane = 0; lane < 32; ++lane) {
    Key best = 0;
    parts.ForEach(Parts::OfLane(lane), [&](int id, float logit) {
      if (rules.mask == nullptr || (rules.mask[id / 32] >> id % 32 & 1) != 0) {
        best = Larger()(best, KeyOf(logit, id));
      } else {
        row[id] = -INFINITY;
      }
    });
    best = ReduceWarp(best, Larger());
    if (threadIdx.x % 32 == lane) mine = best;
  }
  return {parts, mine};
}

// Steps 2 to 6 of Sampling.
__device__ int Sample(const LogitRow& row, const Sampling& sampling, float uniform) {
  if (row.best() < FloorOf(-FLT_MAX)) return kNoToken;
  if (sampling.temperature == 0) return IdOf(row.best());
  const Weight weight = {LogitOf(row.best()), fminf(1 / sampling.temperature, FLT_MAX)};
  const float span = fminf(-logf(sampling.min_p), Weight::kUnderflow);
  Key floor = FloorOf(fmaxf(weight.largest - span * sampling.temperature, -FLT_MAX));
  if (sampling.top_k > 0) floor = row.TopKFloor(floor, sampling.top_k, /*ties=*/true);
  if (sampling.top_p < 1) floor = row.TopPFloor(floor, sampling.top_p, weight);
  return row.Draw(floor, uniform, weight);
}

// The model's own probabilities, before temperature and rules.
class Softmax {
 public:
  // Every thread of the block must call it. `logits` has one row.
  __device__ explicit Softmax(const Logits& logits) : row_(logits.data) {
    const auto for_each = [&](auto visit) {
#pragma unroll 4
      for (int i = threadIdx.x; i < LogitSummary::CountFor(logits.vocabulary); i += kRowThreads) {
        visit(logits.summaries[i]);
      }
    };
    for_each([&](LogitSummary part) { best_ = Larger()(best_, part.best); });
    best_ = ReduceBlock(best_, Larger());
    float mass = 0;
    for_each(
        [&](LogitSummary part) { mass += part.mass * __expf(LogitOf(part.best) - largest()); });
    log_sum_ = logf(ReduceBlock(mass, Sum()));
  }

  __device__ bool finite() const { return !isnan(log_sum_); }

  __device__ SampledToken Score(int id) const {
    if (!finite() || id == kNoToken) return {kNoToken, NAN};
    return {id, fmaxf(row_[id] - largest() - log_sum_, -FLT_MAX)};
  }

  // Needs only the summaries, so the row may never have been written.
  __device__ SampledToken ScoreLikeliest() const {
    return finite() ? SampledToken{IdOf(best_), 0 - log_sum_} : Score(kNoToken);
  }

 private:
  __device__ float largest() const { return LogitOf(best_); }

  const float* row_;
  Key best_ = 0;
  float log_sum_;  // Of exp(logit - largest).
};

// Writes the `count` likeliest tokens, in order.
__device__ void FindLikeliest(const LogitRow& row, const Softmax& softmax, int count,
                              SampledToken* top) {
  __shared__ Key keys[kMaxTopTokens];
  __shared__ int found;
  if (threadIdx.x == 0) found = 0;
  if (softmax.finite()) {
    row.ForEachToken(row.TopKFloor(FloorOf(-FLT_MAX), count, /*ties=*/false),
                     [&](Key key) { keys[atomicAdd(&found, 1)] = key; });
  }
  __syncthreads();
  const int mine = static_cast<int>(threadIdx.x);
  if (mine < found) {
    int rank = 0;
    for (int i = 0; i < found; ++i) rank += keys[i] > keys[mine] ? 1 : 0;
    top[rank] = softmax.Score(IdOf(keys[mine]));
  } else if (mine < count) {
    top[mine] = softmax.Score(kNoToken);
  }
}

__global__ void __launch_bounds__(kRowThreads, 1) Predict(const PredictArguments arguments) {
  const Prediction& prediction = arguments.predictions[blockIdx.x];
  const PredictionKind kind = prediction.kind;
  AwaitPredecessor();
  const Logits logits = arguments.logits.Subspan(blockIdx.x, 1);
  if (kind == PredictionKind::kLogits) {
    auto* output = reinterpret_cast<float*>(prediction.output);
#pragma unroll 8
    for (int id = threadIdx.x; id < logits.vocabulary; id += kRowThreads) {
      output[id] = __ldcg(logits.data + id);
    }
    return;
  }

  const Softmax softmax(logits);
  auto* scored = reinterpret_cast<ScoredToken*>(prediction.output);
  if (prediction.greedy) {
    if (threadIdx.x == 0) scored->token = softmax.ScoreLikeliest();
    return;
  }

  const Parts parts(logits.data, logits.vocabulary);
  LogitRow row(parts, parts.BestOf(Parts::Mine(), logits.summaries));
  if (prediction.top_tokens > 0) FindLikeliest(row, softmax, prediction.top_tokens, scored->top);
  int id = kNoToken;
  if (kind != PredictionKind::kDraw) {
    id = *prediction.id;
  } else if (softmax.finite()) {
    if (arguments.rules != nullptr && arguments.rules[blockIdx.x].any) {
      row = ApplyRules(prediction, arguments.rules[blockIdx.x], parts,
                       arguments.scratch + blockIdx.x * logits.stride);
    }
    id = Sample(row, prediction.sampling, prediction.uniform);
  }
  if (threadIdx.x > 0) return;
  if (kind == PredictionKind::kLogProbability) {
    *reinterpret_cast<float*>(prediction.output) = softmax.Score(id).log_probability;
  } else {
    scored->token = softmax.Score(id);
  }
}

LaunchShape ShapeOf(dim3 grid, int threads, Queue queue) {
  return {.grid = grid, .block = dim3(threads), .stream = queue.stream, .overlaps = queue.overlaps};
}

}  // namespace

cudaError_t LaunchGather(const Prediction* predictions, const Rows& from, Columns columns,
                         const Rows& hidden, Queue queue) {
  const dim3 grid(CeilDiv(columns.count, kThreads), hidden.count);
  return LaunchKernel(Gather, ShapeOf(grid, kThreads, queue), predictions, from, columns, hidden);
}

cudaError_t LaunchSummarize(const Logits& logits, Queue queue) {
  const dim3 grid(CeilDiv(LogitSummary::CountFor(logits.vocabulary), kThreads), logits.count);
  return LaunchKernel(SummarizeRows, ShapeOf(grid, kThreads, queue), logits);
}

cudaError_t LaunchPredict(const PredictArguments& arguments, Queue queue) {
  return LaunchKernel(Predict, ShapeOf(arguments.logits.count, kRowThreads, queue), arguments);
}

}  // namespace rondo::cuda
