// The small stages of kernels/network.h, a token at a time. Different tokens may run on different
// threads at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/network.h"
#include "kernels/segment.h"

namespace rondo::cpu {

// A view of a batch's activations.
struct Rows {
  std::byte* At(int64_t token, int column) const {
    return data + (token * width + column) * SizeOf(dtype);
  }

  // Dense, as [tokens, columns].
  std::vector<float> Read(int64_t first_token, int64_t tokens, Columns columns) const;
  void Read(int64_t token, Columns columns, std::span<float> values) const;
  void Write(int64_t token, Columns columns, std::span<const float> values) const;

  std::byte* data;
  DType dtype;
  int width;
};

// The rows that a slot keeps for its last `length` tokens, `offset` floats from its start.
struct Window {
  int64_t offset;
  int length;
  int columns;
};

// The window before the segment's tokens.
std::vector<float> ReadWindow(const Window& window, const Segment& segment, float* pool);

// Returns that window followed by the `columns` of the segment's tokens, and leaves in the write
// slot what it must keep of them.
std::vector<float> SlideWindow(const Window& window, const Segment& segment, float* pool,
                               const Rows& rows, Columns columns);

// values = weight * values / sqrt(mean(values²) + epsilon).
void RmsNorm(std::span<float> values, std::span<const float> weight, float epsilon);

void Apply(const Normalize& stage, const Rows& rows, int64_t token, std::span<float> residual);
// `inputs` is [taps, columns], and ends with the token's own.
void Apply(const Convolve& stage, const Rows& rows, int64_t token, std::span<const float> inputs);
void Apply(const Modulate& stage, const Rows& rows, int64_t token);
void Apply(const LogSigmoid& stage, const Rows& rows, int64_t token);
void Apply(const Scale& stage, const Rows& rows, int64_t token);
void Apply(const Transform& stage, const Rows& rows, int64_t token,
           std::span<const float> residual);

}  // namespace rondo::cpu
