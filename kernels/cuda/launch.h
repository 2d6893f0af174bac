// The launchers of the recurrences, and of two kernels that copy. A launcher only enqueues work, on
// the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/operator_view.h"
#include "kernels/segment.h"

namespace rondo::cuda {

struct Gpu {
  int compute_capability;  // 90 for sm_90.
  int multiprocessors;
};

constexpr Gpu GpuOf(const cudaDeviceProp& properties) {
  return {10 * properties.major + properties.minor, properties.multiProcessorCount};
}

// Whether launches may use programmatic dependent launch (overlap.cuh). GPUs after Hopper run code
// that was compiled for sm_80, which has no instruction to wait for the previous kernel.
constexpr bool CanOverlap(const Gpu& gpu) { return gpu.compute_capability == 90; }

// The most shared memory that a block may have on every supported GPU (sm_86 is the limit), and on
// Hopper.
inline constexpr int kPortableSharedBytes = 99 * 1024;
inline constexpr int kHopperSharedBytes = 227 * 1024;

// The scratch memory that a chunk scan may use, whatever the length of its segments.
inline constexpr int64_t kWorkspaceBytes = 96 << 20;

// The slots in which a batch's prefills save their states on the way, for the prefix cache. Whole
// chunks end at least kChunkTokens rows apart, so end_row / kChunkTokens identifies each.
struct Checkpoints {
  static constexpr int IndexOf(int end_row) { return end_row / kChunkTokens; }

  // The slot for the state after the whole chunk that ends before `end_row`. It is kNoSlot if that
  // state is not wanted, as for most chunks.
  constexpr Slot At(int end_row) const {
    return table != nullptr ? table[IndexOf(end_row)] : kNoSlot;
  }

  const Slot* table = nullptr;  // On the device. Null if the batch has none.
};

// One launch of a recurrence. All pointers are device pointers, aligned to 128 bytes.
struct Batch {
  Gpu gpu;
  OperatorView op;
  const Segment* segments;
  int num_segments;  // From 1 to 65,535, a grid's limit.
  int num_tokens;    // No segment reaches past this.
  int longest_segment;
  float* pool;
  const std::byte* input;  // A record for each token: see RecordLayout.
  std::byte* output;
  // kWorkspaceBytes of the pool. It may be kNoSlot, unless the scan is split in time.
  Slot workspace;
  // Copies of the first segments, if the caller has them. Reading them from the kernel's arguments
  // saves a load from global memory, which matters to a launch of a few microseconds.
  int num_copied = 0;
  std::array<Segment, 4> copied_segments;
  // Lets the kernel start before the earlier kernels of its stream end (overlap.cuh). Those must
  // then not write the segments. Nor may they write the segments' slots, unless this is a chunk
  // scan, which only prefetches a state until they have ended.
  bool overlaps = false;
  Checkpoints checkpoints;  // Only a chunk scan writes them.

  constexpr Segment SegmentAt(int index) const {
    return index < num_copied ? copied_segments[index] : segments[index];
  }
};

// Token by token, for any operator on any GPU, with any segments.
cudaError_t LaunchRecurrent(const Batch& batch, cudaStream_t stream);

// LaunchRecurrent for `diagonal`, for `mamba1`, and for `rwkv7` and `mamba3`.
cudaError_t LaunchDiagonal(const Batch& batch, cudaStream_t stream);
cudaError_t LaunchSelectiveScan(const Batch& batch, cudaStream_t stream);
cudaError_t LaunchLowRank(const Batch& batch, cudaStream_t stream);

// Whether an operator has a tensor-core prefill on a GPU.
bool HasChunkScan(const OperatorSpec& spec, const Gpu& gpu);

// A gated norm that a chunk scan applies to its own outputs, in place of a Modulate. All heads are
// normalised together, after a silu gate. The scan starts a WideNorm, and the next GEMM finishes
// it. A token's input and output records must be parts of one row.
struct ScanNorm {
  const float* weight = nullptr;  // Null for no norm.
  int64_t gate;                   // Its byte offset in a record, a multiple of 16.
  float* squares;                 // [part, the batch's row].
  int pitch;
};

// Whether the chunk scan can apply a ScanNorm: for `ssd` and `simple_gla`, in bf16 with K = 128.
bool HasScanNorm(const OperatorSpec& spec, const Gpu& gpu);

// Requires HasChunkScan, and segments that replay no journal and persist their state. Blocks start
// in the order of the segments, so the longest should come first.
cudaError_t LaunchChunkScan(const Batch& batch, const ScanNorm& norm, cudaStream_t stream);

// Fills input records from dense tensors, and reports a Finding for each token of each tensor.
struct PackArguments {
  struct Tensor {
    const std::byte* data;
    int elements;    // For each token.
    int64_t offset;  // In bytes, from the start of a record.
    float min;
    float max;
    float ordinary_min;  // These two are the OrdinaryRange. Values beyond it are `outsized`.
    float ordinary_max;
  };

  struct alignas(8) Finding {
    uint32_t digest;
    bool out_of_range;
    bool outsized;
  };

  DType dtype;
  int tokens;
  std::byte* records;
  int64_t record_bytes;
  Finding* findings;  // [tokens, num_tensors].
  int num_tensors = 0;
  std::array<Tensor, kNumRoles> tensors;
};
cudaError_t LaunchPack(const PackArguments& arguments, cudaStream_t stream);

// A copy between any two places that a kernel can address, pinned host memory included.
struct Transfer {
  void* to;
  const void* from;
  int64_t bytes;
};

// Many small copies in one launch, which costs the host far less than a call for each. `transfers`
// is in pinned memory, and must stay as it is until they are done.
cudaError_t LaunchTransfers(std::span<const Transfer> transfers, cudaStream_t stream);

}  // namespace rondo::cuda
