// Prefill attention in 16 bits, for every GPU from sm_80 up and every size of head.
//
// Work. A block has a tile of 64 rows of queries, 16 for each warp. It walks the keys in order, in
// tiles that start at multiples of their size. Values arrive while the scores are computed, and the
// next keys while the values are added.
//
// Precision. Weights are rounded to the dtype for their product with the values. All sums are fp32.
#include "kernels/cuda/attention/query_tile.cuh"

namespace rondo::cuda::attention {
namespace {

constexpr int kPrefillWarps = kPortableTileRows / kMmaRows;
constexpr int kPrefillThreads = 32 * kPrefillWarps;

template <typename Element, int Dim>
struct PrefillShared {
  static constexpr int kKeys = Dim == 256 ? 32 : 64;

  PaddedTile<Element, kMmaRows, Dim> queries[kPrefillWarps];
  PaddedTile<Element, kKeys, Dim> keys;
  PaddedTile<Element, kKeys, Dim> values;
};

template <typename Element, int Dim>
__global__ void __launch_bounds__(kPrefillThreads, 2)
    PortablePrefill(const __grid_constant__ PrefillArguments arguments) {
  constexpr int kKeys = PrefillShared<Element, Dim>::kKeys;
  extern __shared__ __align__(16) std::byte prefill_memory[];
  auto& shared = *reinterpret_cast<PrefillShared<Element, Dim>*>(prefill_memory);
  const AttentionSpec& spec = arguments.layer.spec;
  const QueryTile tile(arguments);
  if (tile.is_padding()) return AwaitPredecessor();
  const int first_row = threadIdx.x / 32 * kMmaRows;
  const WarpRows<Element, Dim> rows(arguments, tile, first_row);
  const int positions[2] = {tile.Position(first_row + LaneRow(0)),
                            tile.Position(first_row + LaneRow(1))};
  auto& queries = shared.queries[threadIdx.x / 32];
  const auto copy = [&](auto& buffer, Half half, int key) {
    buffer.template Copy<kPrefillThreads>(
        arguments.Cached<Element>(tile.run.first.pages, half, tile.key_head, key),
        tile.key_end - key, spec.head_dim);
    CommitCopies();
  };
  AwaitPredecessor();

  int key = tile.key_begin / kKeys * kKeys;
  rows.Copy(arguments.layer.query, queries);
  copy(shared.keys, Half::kKeys, key);
  Softmax softmax(spec.scale);
  Accumulator<Dim> out;
  for (; key < tile.key_end; key += kKeys) {
    WaitCopies<0>();
    __syncthreads();
    copy(shared.values, Half::kValues, key);
    Accumulator<kKeys> scores = Score(queries, shared.keys);

    WaitCopies<0>();
    __syncthreads();
    if (key + kKeys < tile.key_end) copy(shared.keys, Half::kKeys, key + kKeys);
    if (tile.NeedsMask(key, kKeys)) Mask(scores, key, positions, spec.window);
    softmax.Weigh(scores);
    softmax.Rescale(out);
    AddValues(out, Round<Element>(scores), shared.values);
  }
  rows.CopyGates(queries);
  rows.Finish(out, softmax, queries);
}

template <typename Element>
cudaError_t LaunchPortableOf(const PrefillArguments& arguments, Queue queue) {
  return WithDim(arguments, [&]<int Dim> {
    static_assert(sizeof(PrefillShared<Element, Dim>) <= kPortableSharedBytes);
    return LaunchWithShared(PortablePrefill<Element, Dim>,
                            arguments.tiles * arguments.layer.spec.key_heads, kPrefillThreads,
                            sizeof(PrefillShared<Element, Dim>), queue, arguments);
  });
}

}  // namespace

cudaError_t LaunchPortablePrefill(const PrefillArguments& arguments, Queue queue) {
  return arguments.rows.dtype == DType::kBf16 ? LaunchPortableOf<__nv_bfloat16>(arguments, queue)
                                              : LaunchPortableOf<__half>(arguments, queue);
}

}  // namespace rondo::cuda::attention
