// Split-KV decode attention in 16 bits, for every GPU from sm_80 up. It leaves a part (part.cuh)
// for each split, and merge.cu finishes the outputs.
//
// Work. A work item is one split (splits.h) of one head tile of one row, or in a large batch a
// bundle of them. A fixed grid deals the batch's items out in turn, and the shorter ones last. The
// tile's query heads are the rows of one mma, so their keys are read once. If they leave room, a
// draft's neighbouring tokens share the item too. Each warp streams a quarter of every step's keys
// through buffers of its own, and the warps meet only at the end of a split, to merge their parts.
//
// Precision. Weights are rounded to the dtype for their product with the values. All sums are fp32,
// in an order that follows from the splits.
#include <algorithm>

#include "kernels/cuda/attention/warp.cuh"
#include "kernels/cuda/prefetch.cuh"

namespace rondo::cuda::attention {
namespace {

constexpr int kDecodeWarps = 4;
constexpr int kDecodeThreads = 32 * kDecodeWarps;
constexpr int kListedItems = 32;  // A block works out this many of its items at a time.
constexpr int kRoundQueries = 4;  // The warps merge this many queries at a time.

// Its queries are those of `heads` heads of each of its tokens, token by token.
struct Item {
  // A division would be slow. With so many bits, a product with the inverse is exact for a tile.
  static constexpr int kInverseBits = 8;
  static_assert(kMmaRows * kMmaRows <= 1 << kInverseBits);

  __device__ int queries() const { return tokens * heads; }
  __device__ int TokenOf(int query) const { return query * inverse_heads >> kInverseBits; }
  __device__ int RowOf(int query) const { return first_row + TokenOf(query); }
  __device__ int HeadOf(int query) const { return first_head + query - TokenOf(query) * heads; }
  __device__ int PositionOf(int query) const { return place.position + TokenOf(query); }

  TokenPlace place;  // Of the first token.
  int first_row;
  int tokens;
  int key_head;
  int first_head;
  int heads;
  int inverse_heads;
  int first_split;
  int begin;  // The positions of its keys.
  int end;
  int split_keys;
};

// One split of an item. A null `item` means that the block has no more splits.
struct Split {
  __device__ int End() const { return min(begin + item->split_keys, item->end); }

  const Item* item = nullptr;
  int begin = 0;
};

// Counts the items of one head tile of some rows. A row's last item may be short, and its others
// are full. The two counts share a word, so that they add up together.
struct Tally {
  static constexpr int kRowBits = 10;
  static_assert(DecodeArguments::kMaxRows < 1 << kRowBits);

  static __device__ Tally OfRow(int full_items) { return {full_items << kRowBits | 1}; }
  __device__ int full_items() const { return word >> kRowBits; }
  __device__ int rows() const { return word & ((1 << kRowBits) - 1); }  // Those that have items.

  int word;
};

// By row. Rows that share their items leave them to the last of them, which has the most splits.
struct ItemCounts {
  Tally ends[DecodeArguments::kMaxRows];      // Of the rows up to this one.
  uint8_t tokens[DecodeArguments::kMaxRows];  // Of each of its items.
};

template <typename Element, int Dim>
struct DecodeShared {
  static constexpr int kWarpKeys = StepKeys(Dim) / kDecodeWarps;
  static_assert(kPageTokens % kWarpKeys == 0);

  PaddedTile<Element, kMmaRows, Dim> queries;
  PaddedTile<Element, kWarpKeys, Dim> keys[kDecodeWarps];
  PaddedTile<Element, kWarpKeys, Dim> values[kDecodeWarps];
  float parts[kDecodeWarps][kRoundQueries][PartFloats(Dim)];
  Item items[kListedItems];
  ItemCounts counts;
  // What a bundle's splits have given so far. It is allocated only where CanBundle.
  float bundle[kMmaRows][PartFloats(Dim)];
};

// A warp has 32 consecutive rows. Returns how many tokens the items of the lane's row have, or 0 if
// a later row takes its token. Tokens can share items if they follow each other in a session, and
// cut its context at the same keys.
__device__ int TokensOfItems(const TokenPlace& place, const Splits& splits, int most) {
  const auto previous = [](auto value) { return __shfl_up_sync(~0U, value, 1); };
  const auto pages = reinterpret_cast<uintptr_t>(place.pages);
  const bool same_session =
      (previous(pages) == pages) & (previous(place.position) + 1 == place.position);
  const bool same_cuts =
      (previous(splits.begin) == splits.begin) & (previous(splits.keys) == splits.keys);
  const unsigned continues = __ballot_sync(~0U, Lane() > 0 && same_session && same_cuts);
  const int tokens = __clz(~continues << (31 - Lane())) % most + 1;
  return tokens == most || (continues >> Lane() & 2) == 0 ? tokens : 0;
}

// One warp calls this.
__device__ void CountItems(const DecodeArguments& arguments, ItemCounts& counts) {
  const AttentionSpec& spec = arguments.layer.spec;
  int total = 0;
  for (int first = 0; first < arguments.rows.count; first += 32) {
    const int row = first + Lane();
    const TokenPlace place = row < arguments.rows.count ? arguments.places[row] : TokenPlace{};
    const Splits splits = arguments.rule.At(spec, place.position);
    const int tokens = TokensOfItems(place, splits, TileTokens(spec));
    const int items =
        arguments.Bundles(splits) ? CeilDiv(splits.count, kBundleSplits) : splits.count;
    int end = place.pages == nullptr || tokens == 0 ? 0 : Tally::OfRow(items - 1).word;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0U, end, distance);
      if (Lane() >= distance) end += earlier;
    }
    counts.ends[row] = {total + end};
    counts.tokens[row] = tokens;
    total += __shfl_sync(~0U, end, 31);
  }
}

// The full items are numbered first. Otherwise, with rows of one length, some blocks could be dealt
// only full ones and others only short ones.
__device__ Item FindItem(const DecodeArguments& arguments, const ItemCounts& counts, int index) {
  const AttentionSpec& spec = arguments.layer.spec;
  const int tile = index % HeadTiles(spec);
  index /= HeadTiles(spec);
  const int full_items = counts.ends[arguments.rows.count - 1].full_items();
  const bool full = index < full_items;
  const auto end_of = [&](int row) {
    return full ? counts.ends[row].full_items() : full_items + counts.ends[row].rows();
  };
  int row = 0;
  for (int stride = DecodeArguments::kMaxRows / 2; stride > 0; stride /= 2) {
    if (row + stride < arguments.rows.count && end_of(row + stride - 1) <= index) row += stride;
  }
  const int earlier = row > 0 ? counts.ends[row - 1].full_items() : 0;

  const TokenPlace last = arguments.places[row];
  const int tokens = counts.tokens[row];
  const Splits splits = arguments.rule.At(spec, last.position);
  const int count = arguments.Bundles(splits) ? kBundleSplits : 1;
  const int split = ((full ? index : counts.ends[row].full_items()) - earlier) * count;
  const int key_head = tile % spec.key_heads;
  const int in_group = tile / spec.key_heads * kMmaRows;
  const int heads = min(kMmaRows, GroupSize(spec) - in_group);
  const int begin = splits.begin + split * splits.keys;
  return {.place = {last.pages, last.position + 1 - tokens},
          .first_row = row + 1 - tokens,
          .tokens = tokens,
          .key_head = key_head,
          .first_head = key_head * GroupSize(spec) + in_group,
          .heads = heads,
          .inverse_heads = CeilDiv(1 << Item::kInverseBits, heads),
          .first_split = split,
          .begin = begin,
          .end = begin + min(count * splits.keys, last.position + 1 - begin),
          .split_keys = splits.keys};
}

// A block's work on its items. A warp refills each buffer as soon as it is done with it, from the
// next split if need be, so that memory is never idle.
template <typename Element, int Dim>
class Decoder {
 public:
  using Shared = DecodeShared<Element, Dim>;

  __device__ Decoder(const DecodeArguments& arguments, Shared& shared)
      : arguments_(arguments), spec_(arguments.layer.spec), shared_(shared) {}

  // Asks the L2 cache for an item's first steps. Unlike a copy, this may run ahead of the kernel
  // that writes the newest keys.
  __device__ void Prefetch(const Item& item) const {
    constexpr int kSteps = 2;
    constexpr int kLineChannels = 128 / sizeof(Element);
    constexpr int kKeyLines = Dim / kLineChannels;
    const int channel = threadIdx.x % kKeyLines * kLineChannels;
    const int first = item.begin + threadIdx.x / kKeyLines;
    if (channel >= spec_.head_dim) return;
#pragma unroll
    for (int offset = 0; offset < kSteps * StepKeys(Dim); offset += kDecodeThreads / kKeyLines) {
      const KeyRange range = RangeAt(item, first + offset);
      if (range.count <= 0) continue;
      PrefetchToL2(range.keys + channel);
      PrefetchToL2(ValuesOf(range) + channel);
    }
  }

  __device__ __forceinline__ void Run(int items) const {
    const Item* const last = &shared_.items[items - 1];
    Split split = {shared_.items, shared_.items[0].begin};
    CopyQueries(*split.item);
    CopyBoth(FirstRange(split));
    for (int index = 0; split.item != nullptr; ++index) {
      Split next = {split.item, split.End()};
      if (next.begin == split.item->end) {
        next = split.item == last ? Split{} : Split{split.item + 1, split.item[1].begin};
      }
      Attend(split, next, index % 2);
      split = next;
    }
  }

 private:
  // The keys of an item from some key on. A warp takes up to kWarpKeys of them.
  struct KeyRange {
    const Element* keys = nullptr;
    int count = 0;
  };

  static __device__ int Warp() { return threadIdx.x / 32; }
  static __device__ int FirstKey(const Split& split) {
    return split.begin + Warp() * Shared::kWarpKeys;
  }

  __device__ KeyRange RangeAt(const Item& item, int key) const {
    return {arguments_.Cached<Element>(item.place.pages, Half::kKeys, item.key_head,
                                       min(key, item.end - 1)),
            item.end - key};
  }

  __device__ KeyRange FirstRange(const Split& split) const {
    return split.item == nullptr ? KeyRange{} : RangeAt(*split.item, FirstKey(split));
  }

  __device__ const Element* ValuesOf(const KeyRange& range) const {
    return range.keys + spec_.key_heads * kPageTokens * spec_.head_dim;
  }

  // It commits even an empty range, since WaitCopies counts commits.
  __device__ __forceinline__ void Copy(Half half, const KeyRange& range) const {
    auto& tile = (half == Half::kKeys ? shared_.keys : shared_.values)[Warp()];
    const Element* from = half == Half::kKeys ? range.keys : ValuesOf(range);
    if (range.count > 0) tile.template Copy<32, Reads::kOnce>(from, range.count, spec_.head_dim);
    CommitCopies();
  }

  __device__ __forceinline__ void CopyBoth(const KeyRange& range) const {
    Copy(Half::kKeys, range);
    Copy(Half::kValues, range);
  }

  __device__ __forceinline__ void CopyQueries(const Item& item) const {
    constexpr int kPieces = Dim / kPieceChannels;
    const int channel = threadIdx.x % kPieces * kPieceChannels;
#pragma unroll
    for (int first = 0; first < kMmaRows; first += kDecodeThreads / kPieces) {
      const int query = first + threadIdx.x / kPieces;
      const Element* from =
          arguments_.Head<Element>(item.RowOf(query), arguments_.layer.query, item.HeadOf(query));
      CopyPiece(shared_.queries.At(query, channel), from + channel,
                query < item.queries() && channel < spec_.head_dim);
    }
    CommitCopies();
  }

  // On entry, the copies of the split's queries and first ranges have started. On return, so have
  // those of `next`, if there is one.
  __device__ __forceinline__ void Attend(const Split& split, const Split& next, int parity) const {
    const Item& item = *split.item;
    const int end = split.End();
    const int positions[] = {item.PositionOf(LaneRow(0)), item.PositionOf(LaneRow(1))};
    WaitCopies<0>();
    __syncthreads();
    Softmax softmax(spec_.scale);
    Accumulator<Dim> out;
    if (FirstKey(split) >= end) CopyBoth(FirstRange(next));
    for (int key = FirstKey(split); key < end; key += StepKeys(Dim)) {
      const int next_key = key + StepKeys(Dim);
      const KeyRange ahead = next_key < end ? RangeAt(item, next_key) : FirstRange(next);
      WaitCopies<1>();
      __syncwarp();
      auto scores = Score(shared_.queries, shared_.keys[Warp()]);
      __syncwarp();
      Copy(Half::kKeys, ahead);

      Mask(scores, key, positions, spec_.window);
      softmax.Weigh(scores);
      softmax.Rescale(out);
      WaitCopies<1>();
      __syncwarp();
      AddValues(out, Round<Element>(scores), shared_.values[Warp()]);
      __syncwarp();
      Copy(Half::kValues, ahead);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 totals = {softmax.Max(half), softmax.Sum(half)};
      for (int first = 8 * half; first < min(8 * half + 8, item.queries());
           first += kRoundQueries) {
        if (first > 0) __syncthreads();
        if (LaneRow(half) / kRoundQueries == first / kRoundQueries) {
          float* part = shared_.parts[Warp()][LaneRow(half) % kRoundQueries];
#pragma unroll
          for (int i = 2 * half; i < out.kValues; i += 4) {
            *reinterpret_cast<float2*>(part + ColumnOf(i)) = {out.values[i], out.values[i + 1]};
          }
          if (Lane() % 4 == 0) *reinterpret_cast<float2*>(part + Dim) = totals;
        }
        __syncthreads();
        if (first == 0 && next.item != nullptr && next.item != &item) CopyQueries(*next.item);
        MergeWarps(split, first, parity);
      }
    }
  }

  // Finishes the split for a round of queries. `parity` alternates from split to split: a bundle's
  // totals take turns between two places, since one thread writes what several have yet to read.
  __device__ __forceinline__ void MergeWarps(const Split& split, int first, int parity) const {
    const Item& item = *split.item;
    constexpr int kHeadThreads = Dim / Part::kChannels;
    const int channel = threadIdx.x % kHeadThreads * Part::kChannels;
    const int count = channel < spec_.head_dim ? min(kRoundQueries, item.queries() - first) : 0;
#pragma unroll 1
    for (int i = threadIdx.x / kHeadThreads; i < count; i += kDecodeThreads / kHeadThreads) {
      const int query = first + i;
      Part total = Part::Load(shared_.parts[0][i], Dim, channel);
#pragma unroll
      for (int warp = 1; warp < kDecodeWarps; ++warp) {
        total.Merge(Part::Load(shared_.parts[warp][i], Dim, channel));
      }
      float* bundle = shared_.bundle[query];
      if (split.begin != item.begin) {
        const Part own = total;
        total = Part::Load(bundle, Dim + 2 * (1 - parity), channel);
        total.Merge(own);
      }
      if (split.End() != item.end) {
        total.Store(bundle, Dim + 2 * parity, channel);
      } else {
        total.Store(arguments_.PartAt(item.RowOf(query), item.HeadOf(query), item.first_split),
                    spec_.head_dim, channel);
      }
    }
  }

  const DecodeArguments& arguments_;
  const AttentionSpec& spec_;
  Shared& shared_;
};

template <typename Element, int Dim>
__global__ void __launch_bounds__(kDecodeThreads, kDecodeBlocksPerSm)
    AttendSplits(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ __align__(16) std::byte decode_memory[];
  auto& shared = *reinterpret_cast<DecodeShared<Element, Dim>*>(decode_memory);
  const Decoder<Element, Dim> decoder(arguments, shared);
  AdmitSuccessor();
  if (threadIdx.x < 32) CountItems(arguments, shared.counts);
  __syncthreads();
  const Tally all = shared.counts.ends[arguments.rows.count - 1];
  const int total = (all.full_items() + all.rows()) * HeadTiles(arguments.layer.spec);
  // One block that waits is enough to keep the kernels in order, so idle ones make room at once.
  if (total == 0) AwaitPredecessor();

  for (int first = blockIdx.x; first < total; first += kListedItems * gridDim.x) {
    const int items = min(kListedItems, CeilDiv<int>(total - first, gridDim.x));
    if (threadIdx.x < items) {
      shared.items[threadIdx.x] =
          FindItem(arguments, shared.counts, first + threadIdx.x * gridDim.x);
    }
    __syncthreads();
    if (first == blockIdx.x) {
      decoder.Prefetch(shared.items[0]);
      AwaitPredecessor();
    }
    decoder.Run(items);
    __syncthreads();
  }
}

template <typename Element>
cudaError_t LaunchDecodeOf(const DecodeArguments& arguments, const Gpu& gpu, Queue queue) {
  const int most_items =
      arguments.rows.count * HeadTiles(arguments.layer.spec) * arguments.rule.max_splits;
  const int blocks = std::min(most_items, kDecodeBlocksPerSm * gpu.multiprocessors);
  return WithDim(arguments, [&]<int Dim> {
    using Shared = DecodeShared<Element, Dim>;
    constexpr size_t kWithoutBundles = sizeof(Shared) - sizeof(Shared::bundle);
    static_assert(kWithoutBundles <= kPortableSharedBytes);
    // On Hopper, blocks start as the previous kernel frees each multiprocessor, so a small grid
    // would crowd two to a multiprocessor and leave half of them idle. Asking for over half of the
    // shared memory prevents that.
    constexpr size_t kOverHalf = 114 << 10;
    const size_t needed = CanBundle(gpu) ? sizeof(Shared) : kWithoutBundles;
    const size_t padded = gpu.compute_capability == 90 ? std::max(needed, kOverHalf) : needed;
    const cudaError_t error = SetSharedLimit(AttendSplits<Element, Dim>, padded);
    if (error != cudaSuccess) return error;
    return LaunchKernel(AttendSplits<Element, Dim>,
                        {.grid = dim3(blocks),
                         .block = dim3(kDecodeThreads),
                         .shared_bytes = blocks <= gpu.multiprocessors ? padded : needed,
                         .stream = queue.stream,
                         .overlaps = queue.overlaps},
                        arguments);
  });
}

}  // namespace

cudaError_t LaunchDecode(const DecodeArguments& arguments, const Gpu& gpu, Queue queue) {
  return arguments.rows.dtype == DType::kBf16 ? LaunchDecodeOf<__nv_bfloat16>(arguments, gpu, queue)
                                              : LaunchDecodeOf<__half>(arguments, gpu, queue);
}

}  // namespace rondo::cuda::attention
