// Multi-head latent attention (MLA): all heads of a token attend to the same keys, whose first
// channels are also the values. So one token's heads fill the rows of an MMA, and a key is read
// once for both products.
//
// Work. A block takes 32 heads of one row, and 32 keys a step. Each 16 heads have four warps. These
// first score half of the keys on half of the channels each, from queries in registers. They add
// their scores up through shared memory, and then each sums a quarter of the values' channels.
// A decoded row's keys are cut into splits, at places that follow from its position alone, and a
// second kernel merges those in order. A prefilled row has one split. Sizes are padded with zeros.
//
// Precision. Scores, the softmax and sums are fp32, and weights are rounded to 16 bits. An fp32
// network has a kernel of its own, without tensor cores.
#include <algorithm>
#include <type_traits>

#include "kernels/cuda/attention/latent.h"
#include "kernels/cuda/attention/warp.cuh"
#include "kernels/cuda/overlap.cuh"
#include "kernels/cuda/strip.cuh"

namespace rondo::cuda::attention {
namespace {

constexpr int kBlockHeads = 32;
constexpr int kStepKeys = 32;
constexpr int kLatentThreads = 256;
constexpr int kScoredChannels = kMaxLatentKeyDim / 2;  // In each warp.
constexpr int kSummedChannels = kMaxLatentDim / 4;
static_assert(kPageTokens % kStepKeys == 0);

// A split's part is half as large as 128 keys, so shorter ones would cost more than they gain.
constexpr int kMinSplitKeys = 256;
constexpr int kMaxSplits = 64;
constexpr int64_t kMaxLatentWorkspaceBytes = 256 << 20;

constexpr int SplitKeys(int keys) {
  return std::max(int{kMinSplitKeys}, RoundUp(CeilDiv(keys, kMaxSplits), kStepKeys));
}

constexpr int64_t PartBytesPerRow(const AttentionSpec& spec) {
  return int64_t{sizeof(float)} * spec.query_heads * kMaxSplits * PartFloats(spec.latent_dim);
}

struct LatentArguments {
  template <typename Element>
  __device__ Element* InRow(int row, int column) const {
    return reinterpret_cast<Element*>(rows.data) + row * rows.stride + column;
  }

  template <typename Element>
  __device__ Element* KeyAt(const TokenPlace& place, int position) const {
    std::byte* page = pool + static_cast<int64_t>(place.pages[position / kPageTokens]);
    return reinterpret_cast<Element*>(page + layer.page_offset) +
           position % kPageTokens * layer.spec.head_dim;
  }

  __device__ float* PartOf(int row, int head, int split) const {
    const int64_t index = (int64_t{row} * layer.spec.query_heads + head) * kMaxSplits + split;
    return parts + index * PartFloats(layer.spec.latent_dim);
  }

  AttentionLayer layer;
  Rows rows;
  std::byte* pool;
  const TokenPlace* places;
  float* parts;  // Null if the rows are prefilled.
};

template <typename Element>
__global__ void AppendLatents(const LatentArguments arguments) {
  const TokenPlace place = arguments.places[blockIdx.x];
  AwaitPredecessor();
  if (place.pages == nullptr) return;
  const auto* from = arguments.InRow<Element>(blockIdx.x, arguments.layer.key);
  auto* to = arguments.KeyAt<Element>(place, place.position);
  if (threadIdx.x < arguments.layer.spec.head_dim * sizeof(Element) / sizeof(uint4)) {
    reinterpret_cast<uint4*>(to)[threadIdx.x] = reinterpret_cast<const uint4*>(from)[threadIdx.x];
  }
}

template <typename Element>
struct LatentShared {
  PaddedTile<Element, kStepKeys, kMaxLatentKeyDim> keys[2];
  // [16 heads][half of the channels][8 keys][lane]: a lane's four values of an accumulator.
  float4 scores[2][2][kStepKeys / 8][32];
};

// A warp's share of a block's work on one row.
template <typename Element>
class LatentWarp {
 public:
  __device__ LatentWarp(const LatentArguments& arguments, LatentShared<Element>& shared, int row,
                        const TokenPlace& place)
      : arguments_(arguments),
        spec_(arguments.layer.spec),
        shared_(shared),
        row_(row),
        place_(place) {
#pragma unroll
    for (int i = 0; i < kScoredChannels / 4; ++i) {
      const int head = HeadOf(i % 2);
      const int channel = quarter_ / 2 * kScoredChannels + i / 2 * 8 + Lane() % 4 * 2;
      const int column = arguments.layer.query + head * spec_.head_dim + channel;
      queries_.pairs[i] = head < spec_.query_heads && channel < spec_.head_dim
                              ? *reinterpret_cast<uint32_t*>(arguments.InRow<Element>(row, column))
                              : 0;
    }
  }

  // Attends to keys `begin` to `end` - 1. All warps of the block must call it.
  __device__ __forceinline__ void Attend(int split, int begin, int end) {
    Softmax softmax(spec_.scale);
    Accumulator<kSummedChannels> sums;
    const int last[] = {end - 1, end - 1};
    __syncthreads();
    Fetch(0, begin, end);
    for (int first = begin, buffer = 0; first < end; first += kStepKeys, buffer ^= 1) {
      WaitCopies<0>();
      __syncthreads();
      if (first + kStepKeys < end) Fetch(buffer ^ 1, first + kStepKeys, end);
      ScoreQuarter(buffer);
      __syncthreads();
      Accumulator<kStepKeys> scores = AddQuarters();
      Mask(scores, first, last, 0);
      softmax.Weigh(scores);
      softmax.Rescale(sums);
      SumValues(buffer, Round<Element>(scores), sums);
    }
    Write(split, softmax, sums);
  }

 private:
  __device__ int HeadOf(int half) const {
    return blockIdx.z * kBlockHeads + group_ * kMmaRows + LaneRow(half);
  }

  // Keys from `end` on may be NaN, and become zeros.
  __device__ __forceinline__ void Fetch(int buffer, int first, int end) const {
    constexpr int kKeyThreads = kLatentThreads / kStepKeys;
    const int key = threadIdx.x / kKeyThreads;
    const Element* from = arguments_.KeyAt<Element>(place_, first) + key * spec_.head_dim;
#pragma unroll
    for (int i = 0; i < kMaxLatentKeyDim / kPieceChannels; i += kKeyThreads) {
      const int channel = (i + threadIdx.x % kKeyThreads) * kPieceChannels;
      const bool wanted = first + key < end && channel < spec_.head_dim;
      CopyPiece(shared_.keys[buffer].At(key, channel), from + (wanted ? channel : 0), wanted);
    }
    CommitCopies();
  }

  __device__ __forceinline__ void ScoreQuarter(int buffer) const {
    const int key = quarter_ % 2 * 16 + Lane() / 16 * 8 + Lane() % 8;
    const Element* keys =
        shared_.keys[buffer].At(key, quarter_ / 2 * kScoredChannels + Lane() / 8 % 2 * 8);
    Accumulator<16> scores;
#pragma unroll
    for (int channel = 0; channel < kScoredChannels; channel += 16) {
      uint32_t b[4];
      LoadMatrices(b, keys + channel);
      Mma<Element>(scores.values, &queries_.pairs[channel / 4], b);
      Mma<Element>(scores.values + 4, &queries_.pairs[channel / 4], b + 2);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* four = scores.values + 4 * i;
      shared_.scores[group_][quarter_ / 2][quarter_ % 2 * 2 + i][Lane()] = {four[0], four[1],
                                                                            four[2], four[3]};
    }
  }

  __device__ __forceinline__ Accumulator<kStepKeys> AddQuarters() const {
    Accumulator<kStepKeys> scores;
#pragma unroll
    for (int i = 0; i < kStepKeys / 8; ++i) {
      const float4 a = shared_.scores[group_][0][i][Lane()];
      const float4 b = shared_.scores[group_][1][i][Lane()];
      float* four = scores.values + 4 * i;
      four[0] = a.x + b.x;
      four[1] = a.y + b.y;
      four[2] = a.z + b.z;
      four[3] = a.w + b.w;
    }
    return scores;
  }

  __device__ __forceinline__ void SumValues(int buffer, const Operand<kStepKeys>& weights,
                                            Accumulator<kSummedChannels>& sums) const {
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      const Element* values =
          shared_.keys[buffer].At(key + Lane() % 16, quarter_ * kSummedChannels + Lane() / 16 * 8);
#pragma unroll
      for (int channel = 0; channel < kSummedChannels; channel += 16) {
        uint32_t b[4];
        LoadMatrices<true>(b, values + channel);
        Mma<Element>(&sums.values[channel / 2], &weights.pairs[key / 4], b);
        Mma<Element>(&sums.values[channel / 2 + 4], &weights.pairs[key / 4], b + 2);
      }
    }
  }

  __device__ __forceinline__ void Write(int split, const Softmax& softmax,
                                        const Accumulator<kSummedChannels>& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = softmax.Sum(half);
      const int head = HeadOf(half);
      if (head >= spec_.query_heads) continue;
      const int first = quarter_ * kSummedChannels + ColumnOf(0);
      const auto for_each_pair = [&](auto write) {
#pragma unroll
        for (int i = 2 * half; i < sums.kValues; i += 4) {
          const int channel = first + ColumnInFirstLane(i);
          if (channel < spec_.latent_dim) write(channel, sums.values[i], sums.values[i + 1]);
        }
      };
      if (arguments_.parts == nullptr) {
        auto* out = arguments_.InRow<Element>(row_, arguments_.layer.out + head * spec_.latent_dim);
        const float factor = 1 / total;
        for_each_pair([&](int channel, float a, float b) {
          *reinterpret_cast<uint32_t*>(out + channel) = PackPair<Element>(a * factor, b * factor);
        });
      } else {
        float* part = arguments_.PartOf(row_, head, split);
        const auto write = [&](int at, float a, float b) {
          *reinterpret_cast<float2*>(part + at) = {a, b};
        };
        for_each_pair(write);
        if (first == 0) write(spec_.latent_dim, softmax.Max(half), total);
      }
    }
  }

  const LatentArguments& arguments_;
  const AttentionSpec& spec_;
  LatentShared<Element>& shared_;
  const int row_;
  const TokenPlace place_;
  const int group_ = threadIdx.x / 128;  // Which 16 of the block's heads.
  const int quarter_ = threadIdx.x / 32 % 4;
  Operand<kScoredChannels> queries_;
};

// The grid is rows x blocks that share a row's splits x heads.
template <typename Element>
__global__ void __launch_bounds__(kLatentThreads)
    AttendToLatents(const __grid_constant__ LatentArguments arguments) {
  extern __shared__ __align__(16) std::byte memory[];
  const int row = gridDim.x - 1 - blockIdx.x;  // A prefill's longest rows start first.
  const TokenPlace place = arguments.places[row];
  const int keys = place.position + 1;
  const int split_keys = arguments.parts == nullptr ? keys : SplitKeys(keys);
  AwaitPredecessor();
  if (place.pages == nullptr || blockIdx.y * split_keys >= keys) return;
  LatentWarp<Element> warp(arguments, *reinterpret_cast<LatentShared<Element>*>(memory), row,
                           place);
  for (int split = blockIdx.y; split * split_keys < keys; split += gridDim.y) {
    warp.Attend(split, split * split_keys, min(keys, (split + 1) * split_keys));
  }
}

// The grid is rows x heads, and a thread has the channels of a Part.
template <typename Element>
__global__ void MergeLatentSplits(const __grid_constant__ LatentArguments arguments) {
  const int dim = arguments.layer.spec.latent_dim;
  const int channel = threadIdx.x * Part::kChannels;
  const TokenPlace place = arguments.places[blockIdx.x];
  const int splits = CeilDiv(place.position + 1, SplitKeys(place.position + 1));
  AwaitPredecessor();
  if (place.pages == nullptr) return;

  Part total;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    total.Merge(Part::Load(arguments.PartOf(blockIdx.x, blockIdx.y, split), dim, channel));
  }
  const float factor = 1 / total.sum;
  auto* out =
      arguments.InRow<Element>(blockIdx.x, arguments.layer.out + blockIdx.y * dim + channel);
  *reinterpret_cast<uint2*>(out) = {PackPair<Element>(total.out.x * factor, total.out.y * factor),
                                    PackPair<Element>(total.out.z * factor, total.out.w * factor)};
}

// The grid is rows x heads, and a block is one warp.
__global__ void __launch_bounds__(32)
    AttendToFp32Latents(const __grid_constant__ LatentArguments arguments) {
  constexpr int kPerLane = kMaxLatentKeyDim / 32;
  const AttentionSpec& spec = arguments.layer.spec;
  const TokenPlace place = arguments.places[blockIdx.x];
  AwaitPredecessor();
  if (place.pages == nullptr) return;
  const auto load = [&](const float* from) {
    return MakeStrip<kPerLane>(
        [&](int i) { return 32 * i + Lane() < spec.head_dim ? from[32 * i + Lane()] : 0; });
  };
  const Strip<kPerLane> query =
      load(arguments.InRow<float>(blockIdx.x, arguments.layer.query + blockIdx.y * spec.head_dim));
  Strip<kPerLane> sums = {};
  float largest = kNoScore;
  float total = 0;
  for (int position = 0; position <= place.position; ++position) {
    const Strip<kPerLane> key = load(arguments.KeyAt<float>(place, position));
    float score = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) score += query[i] * key[i];
#pragma unroll
    for (int lanes = 16; lanes > 0; lanes /= 2) score += __shfl_xor_sync(~0U, score, lanes);
    score *= spec.scale;
    const float most = fmaxf(largest, score);
    const float before = expf(largest - most);
    const float weight = expf(score - most);
    sums = MakeStrip<kPerLane>([&](int i) { return sums[i] * before + key[i] * weight; });
    total = total * before + weight;
    largest = most;
  }
  auto* out =
      arguments.InRow<float>(blockIdx.x, arguments.layer.out + blockIdx.y * spec.latent_dim);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (32 * i + Lane() < spec.latent_dim) out[32 * i + Lane()] = sums[i] / total;
  }
}

cudaError_t LaunchOnRows(void (*kernel)(LatentArguments), const LatentArguments& arguments,
                         dim3 per_row, int threads, Queue queue, size_t shared_bytes = 0) {
  return LaunchKernel(kernel,
                      {.grid = dim3(arguments.rows.count, per_row.x, per_row.y),
                       .block = dim3(threads),
                       .shared_bytes = shared_bytes,
                       .stream = queue.stream,
                       .overlaps = queue.overlaps},
                      arguments);
}

template <typename Element>
cudaError_t LaunchAppendLatents(const LatentArguments& arguments, Queue queue) {
  return LaunchOnRows(AppendLatents<Element>, arguments, 1,
                      kMaxLatentKeyDim * sizeof(Element) / sizeof(uint4), queue);
}

template <typename Element>
cudaError_t LaunchOnTensorCores(const LatentArguments& all, const AttentionBatch& batch,
                                Queue queue) {
  constexpr size_t kSharedBytes = sizeof(LatentShared<Element>);
  static_assert(kSharedBytes <= kPortableSharedBytes);
  const AttentionSpec& spec = all.layer.spec;
  const int head_blocks = CeilDiv(spec.query_heads, kBlockHeads);
  const auto room = static_cast<int>(std::ssize(batch.workspace) / PartBytesPerRow(spec));
  if (room == 0) return cudaErrorInvalidValue;

  cudaError_t error = SetSharedLimit(AttendToLatents<Element>, kSharedBytes);
  // Decoded rows, as many at a time as the workspace has room for, and then all the others.
  LatentArguments some = all;
  for (int row = 0; error == cudaSuccess && row < all.rows.count; row += some.rows.count) {
    const bool decodes = row < batch.decode_rows;
    some.rows.data = all.rows.At(row, 0);
    some.rows.count = decodes ? std::min(room, batch.decode_rows - row) : all.rows.count - row;
    some.places = all.places + row;
    some.parts = decodes ? reinterpret_cast<float*>(batch.workspace.data()) : nullptr;
    const int ways = CeilDiv(2 * batch.gpu.multiprocessors, some.rows.count * head_blocks);
    error = LaunchOnRows(AttendToLatents<Element>, some,
                         dim3(decodes ? std::min(ways, kMaxSplits) : 1, head_blocks),
                         kLatentThreads, queue, kSharedBytes);
    if (error != cudaSuccess || !decodes) continue;
    error = LaunchOnRows(MergeLatentSplits<Element>, some, spec.query_heads,
                         spec.latent_dim / Part::kChannels, queue);
  }
  return error;
}

template <typename Element>
cudaError_t LaunchLatents(const LatentArguments& all, const AttentionBatch& batch, Queue queue) {
  const int query_heads = all.layer.spec.query_heads;
  const cudaError_t error = LaunchAppendLatents<Element>(all, queue);
  if (error != cudaSuccess || query_heads == 0) return error;
  if constexpr (std::is_same_v<Element, float>) {
    return LaunchOnRows(AttendToFp32Latents, all, query_heads, 32, queue);
  } else {
    return LaunchOnTensorCores<Element>(all, batch, queue);
  }
}

}  // namespace
}  // namespace rondo::cuda::attention

namespace rondo::cuda {

int64_t LatentAttentionWorkspaceBytes(const AttentionSpec& spec, int decode_rows) {
  return std::min(attention::PartBytesPerRow(spec) * decode_rows,
                  attention::kMaxLatentWorkspaceBytes);
}

cudaError_t LaunchLatentAttention(const AttentionLayer& layer, const AttentionBatch& batch,
                                  Queue queue) {
  const attention::LatentArguments all = {layer, batch.rows, batch.pool, batch.places};
  const auto launch = batch.rows.dtype == DType::kFp32   ? attention::LaunchLatents<float>
                      : batch.rows.dtype == DType::kBf16 ? attention::LaunchLatents<__nv_bfloat16>
                                                         : attention::LaunchLatents<__half>;
  return launch(all, batch, queue);
}

}  // namespace rondo::cuda
