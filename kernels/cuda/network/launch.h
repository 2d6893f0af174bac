// The stages of kernels/network.h that are not products, recurrences or attention, and both ends of
// a language model. Pointers are the device's, and a launcher only enqueues work.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/network.h"
#include "kernels/readout.h"
#include "kernels/segment.h"

namespace rondo::cuda {

// A row of activations for each token of a batch.
struct Rows {
  DType dtype;
  std::byte* data;
  int64_t stride;  // In elements, a multiple of kColumnAlignment.
  int count;

  constexpr std::byte* At(int64_t row, int column) const {
    return data + (row * stride + column) * SizeOf(dtype);
  }
};

// Where to enqueue a kernel.
struct Queue {
  cudaStream_t stream;
  bool overlaps = false;  // See overlap.cuh. The kernels ahead must change nothing but activations.
};

// residual = scale * table[ids], where the rows of both are dense.
struct EmbedArguments {
  DType dtype;
  const std::byte* table;
  int columns;
  const int32_t* ids;
  int tokens;
  float scale;
  float* residual;
};
cudaError_t LaunchEmbed(const EmbedArguments& arguments, cudaStream_t stream);

inline constexpr int kNoColumn = -1;

struct NormalizeArguments {
  Rows rows;
  float* residual;
  int addend;  // Its first column, or kNoColumn.
  float addend_scale;
  Columns out;
  const float* weight;  // Null to copy the residual as it is.
  float epsilon;
};
cudaError_t LaunchNormalize(const NormalizeArguments& arguments, Queue queue);

struct ModulateArguments {
  Rows rows;
  Columns in;
  int gate;  // Its first column, or kNoColumn.
  int out;
  Activation activation;
  GateNorm norm;
  int group;
  const float* weight;
  float epsilon;
};
// The first is for a stage with a norm, and the second for one without.
cudaError_t LaunchGatedNorm(const ModulateArguments& arguments, Queue queue);
cudaError_t LaunchGate(const ModulateArguments& arguments, Queue queue);

cudaError_t LaunchScale(const Rows& rows, Columns columns, const float* factors, Queue queue);

cudaError_t LaunchLogSigmoid(const Rows& rows, const LogSigmoid& stage, Queue queue);

// The windows of a batch's sessions over some columns. A segment with no write slot is padding.
struct Windows {
  Rows rows;
  Columns in;
  int length;
  float* pool;  // With the window's offset in a slot added.
  const Segment* segments;
  int num_segments;
  int longest_segment;
};

// Moves the windows past the segments' tokens.
cudaError_t LaunchSlide(const Windows& windows, Queue queue);

// Also slides the windows. There is one tap more than their length.
struct ConvolveArguments {
  Windows windows;
  int out;
  const float* weight;
  const float* bias;
  Activation activation;
};
cudaError_t LaunchConvolve(const ConvolveArguments& arguments, Queue queue);

// One use of a language model's head.
struct alignas(16) Prediction {
  enum class Kind : int32_t { kLogits, kLogProbability, kSample };
  static constexpr int kNoRow = -1;

  // The hidden state to predict from: one in a slot, or a row's, or with neither, zeros.
  const float* kept = nullptr;
  int32_t row = kNoRow;

  Kind kind;
  int32_t* id;  // Whose log-probability is wanted, or where a sampled id goes besides `output`.
  Sampling sampling;
  std::byte* output;  // May be pinned host memory.
};

// Collects the predictions' hidden states into the first columns of `hidden`, a row for each.
cudaError_t LaunchGather(const Prediction* predictions, const Rows& from, Columns columns,
                         const Rows& hidden, cudaStream_t stream);

// All that a greedy choice and a log-probability need to know of some logits.
struct alignas(16) LogitSummary {
  static constexpr int kLogits = 8192;  // A row is first summarised in parts of this size.

  float least;
  float largest;
  int32_t best;  // The lowest id that has the largest logit.
  float mass;    // The sum of exp(logit - largest).
};

// Turns a row of logits into the output of each prediction.
struct PredictArguments {
  const Prediction* predictions;
  int count;
  const float* logits;
  int64_t stride;  // A multiple of 4.
  int vocabulary;
  LogitSummary* summaries;  // Room for those of every row's parts.
};
cudaError_t LaunchPredict(const PredictArguments& arguments, Queue queue);

}  // namespace rondo::cuda
