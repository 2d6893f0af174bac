// The Attend stage of kernels/network.h on the GPU. docs/attention.md explains the kernels.
//
// Pointers are the device's unless marked otherwise, and the launcher only enqueues work. A row's
// result depends on its session's tokens, the layer, the GPU and whether the row is decoded or
// prefilled. It does not depend on the other rows, or on where a prefill is cut.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "kernels/attention.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/network/launch.h"
#include "kernels/page.h"

namespace rondo::cuda {

struct AttentionLayer {
  AttentionSpec spec;  // Its scale is positive.

  // First columns in a row. The queries are overwritten.
  int query;
  int key;
  int value;
  int gate;  // Or kNoColumn.
  int out;

  const float* query_norm;  // Both null for none.
  const float* key_norm;
  float epsilon;
  const float* frequencies;
  int num_frequencies;
  float rotary_scale;

  int64_t page_offset;  // Where the layer's keys start in a page, in bytes.
};

// A kernel may read keys and values before a sliding window, back to the last multiple of this. The
// page table must reach that far, and those values must be finite, since they are multiplied by
// zero.
inline constexpr int kKeyAlignment = 256;

// Where a row's token lies in its session. The default is a row of padding, which is left alone.
struct alignas(16) TokenPlace {
  const Page* pages = nullptr;  // Its page table. Only the entries that it reads must exist.
  int32_t position = 0;
};

// Consecutive rows that are consecutive tokens of one session, which has no others in the batch.
struct PrefillRun {
  TokenPlace first;
  int32_t first_row;
  int32_t num_tokens;
};

struct AttentionBatch {
  Gpu gpu;
  Rows rows;
  std::byte* pool;
  const TokenPlace* places;  // One for each row.
  // The rows before this are decoded, each as a lone step, or are padding. Without prefills a
  // launch can be captured in a graph, and replayed with other places and page tables.
  int decode_rows;
  // At most so many sessions have those rows. It bears only on speed.
  int decode_sessions = std::numeric_limits<int>::max();
  std::span<const PrefillRun> prefills;  // In host memory, and read only during the call.
  std::span<std::byte> workspace;        // Aligned to 16 bytes. Layers may share it.
  // Set in a CUDA graph of a single prefill, which is followed only by padding. It points to that
  // prefill's length. The PrefillRun then only sizes the grids, and the kernels read the page table
  // and the position from places[0].
  const int32_t* lone_prefill_tokens = nullptr;
  int forced_splits = 0;  // For benchmarks: decode cuts a context into at most this many.
};

// The workspace for batches of up to `decode_rows` rows. It stops growing at 256 MiB, and larger
// batches then take several launches.
int64_t AttentionWorkspaceBytes(const AttentionSpec& spec, const Gpu& gpu, int decode_rows);

// Adds every row's key and value to its session's pages, and then writes the rows' outputs. It may
// overwrite the rest of a session's last page.
cudaError_t LaunchAttention(const AttentionLayer& layer, const AttentionBatch& batch, Queue queue);

}  // namespace rondo::cuda
