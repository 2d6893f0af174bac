// The stages of kernels/network.h that are not products, recurrences or attention, and both ends of
// a language model. Pointers are the device's, and a launcher only enqueues work.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/queue.h"
#include "kernels/network.h"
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
  bool fp32_in;
};
// The first is for a stage with a norm, and the second for one without.
cudaError_t LaunchGatedNorm(const ModulateArguments& arguments, Queue queue);
cudaError_t LaunchGate(const ModulateArguments& arguments, Queue queue);

cudaError_t LaunchScale(const Rows& rows, Columns columns, const float* factors, Queue queue);

cudaError_t LaunchLogSigmoid(const Rows& rows, const LogSigmoid& stage, Queue queue);

// `residual` is that of the first row, if the network has one.
cudaError_t LaunchTransform(const Rows& rows, const float* residual, const Transform::Kind& kind,
                            const float* parameters, Queue queue);

// The windows of a batch's sessions. A window holds the last `length` tokens' values in some
// columns, such as a convolution's state. A segment with no write slot is padding.
struct Windows {
  Rows rows;
  Columns in;
  int length;
  float* pool;  // The state pool, plus the window's offset within a slot.
  const Segment* segments;
  int num_segments;
  int longest_segment;
};

// Advances the windows over the segments' tokens, and saves them in any checkpoints on the way.
cudaError_t LaunchSlide(const Windows& windows, Checkpoints checkpoints, Queue queue);

// A causal depthwise convolution, which also advances the windows. It has `length + 1` taps.
struct ConvolveArguments {
  Windows windows;
  int out;
  const float* weight;
  const float* bias;
  Activation activation;
};
cudaError_t LaunchConvolve(const ConvolveArguments& arguments, Checkpoints checkpoints,
                           Queue queue);

}  // namespace rondo::cuda
