// The stages of kernels/network.h that are neither products nor recurrences, and both ends of a
// language model. Pointers are the device's, and a launcher only enqueues work.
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
  bool overlaps = false;  // See overlap.cuh. The kernel ahead must change nothing but activations.
};

// residual = table[ids], where the rows of both are dense.
struct EmbedArguments {
  DType dtype;
  const std::byte* table;
  int columns;
  const int32_t* ids;
  int tokens;
  float* residual;
};
cudaError_t LaunchEmbed(const EmbedArguments& arguments, cudaStream_t stream);

inline constexpr int kNoColumn = -1;

struct NormalizeArguments {
  Rows rows;
  float* residual;
  int addend;  // Its first column, or kNoColumn.
  Columns out;
  const float* weight;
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
  int group;  // Divides the columns, even without a norm.
  const float* weight;
  float epsilon;
};
cudaError_t LaunchModulate(const ModulateArguments& arguments, Queue queue);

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

// Turns a row of logits into the output of each prediction.
struct PredictArguments {
  const Prediction* predictions;
  int count;
  const float* logits;
  int64_t stride;  // A multiple of 4.
  int vocabulary;
};
cudaError_t LaunchPredict(const PredictArguments& arguments, cudaStream_t stream);

}  // namespace rondo::cuda
