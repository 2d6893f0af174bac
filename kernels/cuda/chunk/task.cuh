// How each kind of launch is shared out among its blocks.
#pragma once

#include "kernels/cuda/chunk/handover.cuh"
#include "kernels/cuda/chunk/stage.cuh"

namespace rondo::cuda::chunk {

// The task of a kPrepareOnly or kScanOnly block. Blocks are ordered by segment, then head, then
// preparer or band.
template <typename T>
__device__ __forceinline__ Task FindTaskInRange(const Batch& batch, const ChunkRange& range) {
  const OperatorSpec& spec = batch.op.spec;
  const int parts = T::kScans ? spec.value_dim / kBandRows : range.preparers;
  const int part = blockIdx.x % parts;
  const int head_index = blockIdx.x / parts;
  const int head = head_index % spec.value_heads;
  const Segment segment = batch.SegmentAt(head_index / spec.value_heads);

  // The block takes every stride-th chunk of the tokens from its first to the range's end.
  const int stride = T::kScans ? 1 : parts;
  const int chunk = T::kScans ? 0 : part;
  const int skipped = (range.first_chunk + chunk) * kTile;
  const int reach = max(min(segment.num_tokens - skipped, (range.chunks - chunk) * kTile), 0);
  const int tokens = reach / (stride * kTile) * kTile + min(reach % (stride * kTile), kTile);

  const int row = head * spec.value_dim + (T::kScans ? part * kBandRows : 0);
  const bool has_ended = range.first_chunk > 0 && tokens == 0;
  const auto rows_in = [&](Slot slot) {
    return slot == kNoSlot || has_ended ? nullptr
                                        : StateIn(batch.pool, slot) + row * T::KeyDim(spec);
  };
  auto* handovers = reinterpret_cast<Handover<T>*>(StateIn(batch.pool, batch.workspace));
  return {.initial = rows_in(range.first_chunk == 0 ? segment.read_slot : segment.write_slot),
          .final = rows_in(segment.write_slot),
          .first_token = segment.first_token + skipped,
          .tokens = tokens,
          .head = head,
          .key_head = head / spec.heads_per_key_head(),
          .first_row = row,
          .handovers = handovers + head_index * range.chunks + chunk,
          .chunk_stride = stride};
}

// The task of any block. In kScan and kSummary, blocks are ordered by segment or span, and then by
// rows.
template <typename T>
__device__ __forceinline__ Task FindTask(const Arguments& arguments, unsigned block) {
  const auto& [maps, batch, split, range, first_band, norm] = arguments;
  if (!T::kPrepares || !T::kScans) return FindTaskInRange<T>(batch, range);
  const OperatorSpec& spec = batch.op.spec;
  const int head_rows = T::kOutputs ? spec.value_dim : SummaryRows(spec);
  const int blocks = spec.value_heads * head_rows / (T::kBands * kBandRows);
  block += first_band / T::kBands;
  const int index = block / blocks;
  const int row = block % blocks * T::kBands * kBandRows;
  const int64_t offset = int64_t{row} * T::KeyDim(spec);

  const Segment segment = batch.SegmentAt(split.spans == 1 ? index : 0);
  Task task = {.initial = nullptr,
               .final = StateIn(batch.pool, segment.write_slot) + offset,
               .first_token = segment.first_token,
               .tokens = segment.num_tokens * T::kRank,
               .head = row / head_rows,
               .key_head = row / head_rows / spec.heads_per_key_head(),
               .first_row = row};
  if (split.spans == 1) {
    if (segment.read_slot != kNoSlot)
      task.initial = StateIn(batch.pool, segment.read_slot) + offset;
    return task;
  }

  task.first_token += index * split.span_tokens;
  task.tokens = min(split.span_tokens, segment.num_tokens - index * split.span_tokens);
  if constexpr (T::kOutputs) {
    task.initial = SpanStart(batch, index) + offset;
    if (index + 1 < split.spans) task.final = nullptr;
  } else {
    task.final = SummaryOf(batch, split, index, 0) + offset;
    task.first_row = task.head * spec.value_dim + row % head_rows;
    task.transition_row = row % head_rows - spec.value_dim;
  }
  return task;
}

}  // namespace rondo::cuda::chunk
