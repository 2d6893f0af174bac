// A prefill block's tile of queries (see PrefillArguments), and a warp's 16 rows of it on their way
// in and out.
#pragma once

#include "kernels/cuda/attention/warp.cuh"

namespace rondo::cuda::attention {

struct QueryTile {
  // A run's last tile has the most keys, and comes first.
  __device__ explicit QueryTile(const PrefillArguments& arguments) {
    const AttentionSpec& spec = arguments.layer.spec;
    const int index = blockIdx.x / spec.key_heads;
    int run_index = 0;
    while (arguments.tile_ends[run_index] <= index) ++run_index;
    run = arguments.lone_prefill_tokens == nullptr
              ? arguments.runs[run_index]
              : PrefillRun{arguments.places[0], 0, *arguments.lone_prefill_tokens};
    key_head = blockIdx.x % spec.key_heads;
    group = GroupSize(spec);
    first = (arguments.tile_ends[run_index] - 1 - index) * arguments.tile_rows;
    rows = min(arguments.tile_rows, run.num_tokens * group - first);
    key_begin = FirstVisibleKey(spec, Position(0));
    key_end = Position(rows - 1) + 1;
    common_begin = FirstVisibleKey(spec, key_end - 1);
    common_end = Position(0) + 1;
  }

  __device__ bool is_padding() const { return rows <= 0; }

  // Rows past the tile's end repeat its last.
  __device__ int Position(int row) const {
    return run.first.position + (first + min(row, rows - 1)) / group;
  }

  // Whether some row may not see some of `count` keys.
  __device__ bool NeedsMask(int first_key, int count) const {
    return first_key < common_begin || first_key + count > common_end;
  }

  PrefillRun run;
  int key_head;
  int group;
  int first;  // Among the run's rows of queries.
  int rows;
  int key_begin;  // The keys that any row sees.
  int key_end;
  int common_begin;  // The keys that every row sees.
  int common_end;
};

// The rows pass through a `Buffer` in shared memory, so that each access to global memory is 16
// bytes a lane. buffer.At(row, channel) is an element of it.
template <typename Element, int Dim>
class WarpRows {
 public:
  __device__ WarpRows(const Arguments& arguments, const QueryTile& tile, int first_row)
      : arguments_(arguments), count_(tile.rows - first_row) {
    const int row = tile.first + min(first_row + Lane() % kMmaRows, tile.rows - 1);
    const int head = tile.key_head * tile.group + row % tile.group;
    lane_offset_ = (tile.run.first_row + row / tile.group) * arguments.rows.stride +
                   head * arguments.layer.spec.head_dim;
  }

  // Starts to copy the rows' queries or gates.
  template <typename Buffer>
  __device__ __forceinline__ void Copy(int column, Buffer& buffer) const {
    ForEachPiece([&](int row, int channel, Element* at) {
      CopyPiece(buffer.At(row, channel), at + column, channel < arguments_.layer.spec.head_dim);
    });
    CommitCopies();
  }

  // The gates overwrite the queries in the buffer, which must no longer be needed.
  template <typename Buffer>
  __device__ __forceinline__ void CopyGates(Buffer& buffer) const {
    if (arguments_.layer.gate != kNoColumn) Copy(arguments_.layer.gate, buffer);
  }

  // Normalises and gates the sums, and writes them. Follows CopyGates.
  template <typename Buffer>
  __device__ __forceinline__ void Finish(Accumulator<Dim>& out, const Softmax& softmax,
                                         Buffer& buffer) const {
    const AttentionLayer& layer = arguments_.layer;
    const auto pair_at = [&](int i) { return buffer.At(LaneRow(HalfOf(i)), ColumnOf(i)); };
    const float inverse_sums[2] = {1 / softmax.Sum(0), 1 / softmax.Sum(1)};
    WaitCopies<0>();
    __syncwarp();
    if (layer.gate != kNoColumn) {
#pragma unroll
      for (int i = 0; i < out.kValues; ++i) {
        out.values[i] *= QuickSigmoid(static_cast<float>(*pair_at(i)));
      }
    }
#pragma unroll
    for (int i = 0; i < out.kValues; i += 2) {
      const float scale = inverse_sums[HalfOf(i)];
      *reinterpret_cast<uint32_t*>(pair_at(i)) =
          PackPair<Element>(out.values[i] * scale, out.values[i + 1] * scale);
    }
    __syncwarp();
    ForEachPiece([&](int row, int channel, Element* at) {
      if (row >= count_ || channel >= layer.spec.head_dim) return;
      *reinterpret_cast<uint4*>(at + layer.out) =
          *reinterpret_cast<uint4*>(buffer.At(row, channel));
    });
  }

 private:
  // Calls visit(row, channel, its address if the heads started at column 0).
  template <typename Visit>
  __device__ __forceinline__ void ForEachPiece(Visit visit) const {
    constexpr int kPieces = Dim / kPieceChannels;
    const int channel = Lane() % kPieces * kPieceChannels;
#pragma unroll 4
    for (int first = 0; first < kMmaRows; first += 32 / kPieces) {
      const int row = first + Lane() / kPieces;
      const int64_t offset = __shfl_sync(~0U, lane_offset_, row);
      visit(row, channel, arguments_.Head<Element>(0, 0, 0) + offset + channel);
    }
  }

  const Arguments& arguments_;
  int count_;
  int64_t lane_offset_;  // Lane r works out where row r is, since that takes a division.
};

}  // namespace rondo::cuda::attention
