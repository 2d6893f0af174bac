// A block's share of a launch.
#pragma once

#include "kernels/cuda/chunk/launch.h"

namespace rondo::cuda::chunk {

struct Task {
  // The block's rows of state. With no `initial`, they start from zero, or from the identity.
  const float* initial;
  float* final;
  int first_token;
  int tokens;
  int head;  // The first value head.
  int key_head;
  int first_row;  // Among the value_heads * value_dim rows of the state.
  // Where the block starts in a summary's M, whose rows see no values. Otherwise negative.
  int transition_row = -1;
};

// Blocks go by segment or span, and then by rows.
template <typename T>
__device__ __forceinline__ Task FindTask(const Arguments& arguments) {
  const auto& [records, batch, split] = arguments;
  const OperatorSpec& spec = batch.op.spec;
  const int head_rows = T::kOutputs ? spec.value_dim : SummaryRows(spec);
  const int blocks = spec.value_heads * head_rows / (T::kBands * kBandRows);
  const int index = blockIdx.x / blocks;
  const int row = blockIdx.x % blocks * T::kBands * kBandRows;
  const int64_t offset = int64_t{row} * kKeyDim;

  const Segment segment = batch.SegmentAt(split.spans == 1 ? index : 0);
  Task task = {.initial = nullptr,
               .final = StateIn(batch.pool, segment.write_slot) + offset,
               .first_token = segment.first_token,
               .tokens = segment.num_tokens,
               .head = row / head_rows,
               .key_head = row / head_rows / (spec.value_heads / spec.key_heads),
               .first_row = row};
  if (split.spans == 1) {
    if (segment.read_slot != kNoSlot)
      task.initial = StateIn(batch.pool, segment.read_slot) + offset;
    return task;
  }

  task.first_token += index * split.span_tokens;
  task.tokens = min(split.span_tokens, segment.num_tokens - index * split.span_tokens);
  if constexpr (T::kOutputs) {
    float* start = StartOf(batch, split, index) + offset;
    task.initial = start;
    if (index + 1 < split.spans) task.final = start;  // Nothing reads it.
  } else {
    task.final = SummaryOf(batch, split, index, 0) + offset;
    task.first_row = task.head * spec.value_dim + row % head_rows;
    task.transition_row = row % head_rows - spec.value_dim;
  }
  return task;
}

}  // namespace rondo::cuda::chunk
