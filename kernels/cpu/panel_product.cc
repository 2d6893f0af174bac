#include "kernels/cpu/panel_product.h"

#include <algorithm>
#include <type_traits>

#include "kernels/round_up.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/panel_product.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"  // Compiles this file again for each instruction set.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Words = hn::Repartition<int32_t, Floats>;
using Shorts = hn::Repartition<int16_t, Floats>;
using Vector = hn::Vec<Floats>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int64_t kPanelRows = kPanelVectors * kLanes;
constexpr int kSlices = kPanelVectors / 2;  // A slice of a panel is two vectors wide.
constexpr int64_t kLineBytes = 64;

template <typename T>
HWY_INLINE const T* As(const void* data) {
  return static_cast<const T*>(data);
}

// A step is one multiply-add instruction. It takes one column in floats, or two in 16-bit integers.
struct FloatSteps {
  using Sum = Vector;
  static constexpr int64_t kStepColumns = 1;
  static constexpr int kTileTokens = 6;  // 12 accumulators, which leave 4 of AVX2's registers.
  static HWY_INLINE Sum Zero() { return hn::Zero(Floats()); }
  static HWY_INLINE Sum MulAdd(Vector weights, const float* x, Sum sum) {
    return hn::MulAdd(weights, hn::Set(Floats(), *x), sum);
  }
};

struct IntegerSteps {
  using Sum = hn::Vec<Words>;
  static constexpr int64_t kStepColumns = 2;
  static constexpr int kTileTokens = 4;  // Each product needs a register until it is added.
  static HWY_INLINE Sum Zero() { return hn::Zero(Words()); }
  static HWY_INLINE Sum MulAdd(Vector weights, const float* x, Sum sum) {
    const auto pair = hn::BitCast(Shorts(), hn::Set(Words(), hwy::BitCastScalar<int32_t>(*x)));
    return hn::Add(sum, hn::WidenMulPairwiseAdd(Words(), hn::BitCast(Shorts(), weights), pair));
  }
};

struct Slice {
  Vector vectors[2];
};

// Each weight format has a struct like this. Widen converts the weights of one step of a slice to
// the type that is multiplied. The true weights are kScale times the result.
template <typename T>
struct FloatUnits : FloatSteps {
  static constexpr int kSteps = 1;
  static constexpr int64_t kSliceBytes = 2 * kLanes * sizeof(T);
  static constexpr float kScale = 1;
  static HWY_INLINE Vector Load(const T* units) {
    const auto loaded = hn::LoadU(hn::Rebind<T, Floats>(), units);
    if constexpr (std::is_same_v<T, float>) {
      return loaded;
    } else {
      return hn::PromoteTo(Floats(), loaded);
    }
  }
  static HWY_INLINE Slice Widen(const std::byte* units, int /*step*/) {
    return {Load(As<T>(units)), Load(As<T>(units) + kLanes)};
  }
};

// Moving an E4M3 value's bits into an fp16, with a zero as the top bit of the exponent, gives
// exactly 1/256 of that value, even if it is subnormal.
struct Fp8Units : FloatSteps {
  static constexpr int kSteps = 1;
  static constexpr int64_t kSliceBytes = 2 * kLanes;
  static constexpr float kScale = 256;
  static HWY_INLINE Slice Widen(const std::byte* units, int /*step*/) {
    const auto bytes = hn::LoadU(hn::Rebind<int8_t, Shorts>(), As<int8_t>(units));
    const auto bits =
        hn::AndNot(hn::Set(Shorts(), 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(Shorts(), bytes)));
    const hn::Half<Shorts> half;
    const hn::Rebind<hwy::float16_t, Floats> fp16;
    return {hn::PromoteTo(Floats(), hn::BitCast(fp16, hn::LowerHalf(half, bits))),
            hn::PromoteTo(Floats(), hn::BitCast(fp16, hn::UpperHalf(half, bits)))};
  }
};

struct Int4Units : IntegerSteps {
  static constexpr int kSteps = 4;
  static constexpr int64_t kSliceBytes = 2 * kLanes * sizeof(uint32_t);
  static constexpr float kScale = 1;
  static HWY_INLINE Vector Load(const std::byte* units, int step) {
    const hn::RebindToUnsigned<Shorts> tag;
    const auto shifted = hn::ShiftRightSame(hn::LoadU(tag, As<uint16_t>(units)), 4 * step);
    return hn::BitCast(Floats(), step == kSteps - 1 ? shifted : hn::And(shifted, hn::Set(tag, 15)));
  }
  static HWY_INLINE Slice Widen(const std::byte* units, int step) {
    return {Load(units, step), Load(units + kSliceBytes / 2, step)};
  }
};

// Weights that another format's Widen has already converted, so that many tokens can reuse them.
template <typename Steps>
struct WidenedUnits : Steps {
  static constexpr int kSteps = 1;
  static constexpr int64_t kSliceBytes = sizeof(Slice);
  static HWY_INLINE Slice Widen(const std::byte* units, int step) {
    return FloatUnits<float>::Widen(units, step);
  }
};

// Some slices of one chunk of a panel, and some tokens.
struct Tile {
  const std::byte* units;
  int64_t unit_stride;
  int64_t num_units;
  const float* scales;  // Of its rows, as are the zero points.
  const float* zero_points;
  const float* tokens;
  int64_t token_stride;
  const IntegerScale* token_scales;
  float* sums;              // [tokens, kPanelRows].
  const std::byte* coming;  // Weights that a later tile reads.
};

// A tile prefetches whichever would otherwise keep it waiting: the coming weights if it has all the
// tokens, or else the next tile's tokens.
enum class Prefetch { kWeights, kTokens };

template <typename Units, int Slices, int Tokens, Prefetch Wanted>
HWY_INLINE void AddTile(const Tile& tile) {
  typename Units::Sum sums[Tokens][2 * Slices];
#pragma GCC unroll 16
  for (int i = 0; i < Tokens * 2 * Slices; ++i) sums[i % Tokens][i / Tokens] = Units::Zero();

  const std::byte* units = tile.units;
  const float* x = tile.tokens;
#pragma GCC unroll 2
  for (int64_t unit = 0; unit < tile.num_units; ++unit) {
    if constexpr (Wanted == Prefetch::kWeights) {
      constexpr int64_t kBytes = Slices * Units::kSliceBytes;
      for (int64_t at = 0; at < kBytes; at += kLineBytes) {
        hwy::Prefetch(tile.coming + unit * kBytes + at);
      }
    } else {
      hwy::Prefetch(tile.tokens + Tokens * (tile.token_stride + unit));
    }
#pragma GCC unroll 16
    for (int i = 0; i < Slices * Units::kSteps; ++i) {
      const int s = i / Units::kSteps;
      const int step = i % Units::kSteps;
      const Slice slice = Units::Widen(units + s * Units::kSliceBytes, step);
#pragma GCC unroll 16
      for (int j = 0; j < 2 * Tokens; ++j) {
        auto& sum = sums[j / 2][2 * s + j % 2];
        sum = Units::MulAdd(slice.vectors[j % 2], x + j / 2 * tile.token_stride + step, sum);
      }
    }
    units += tile.unit_stride;
    x += Units::kSteps;
  }

#pragma GCC unroll 16
  for (int i = 0; i < Tokens * 2 * Slices; ++i) {
    const int token = i % Tokens;
    const int64_t row = i / Tokens * kLanes;
    Vector scale = hn::LoadU(Floats(), tile.scales + row);
    Vector sum;
    if constexpr (Units::kStepColumns == 1) {
      sum = sums[token][i / Tokens];
    } else {
      const auto [token_scale, token_sum] = tile.token_scales[token];
      sum = hn::NegMulAdd(hn::LoadU(Floats(), tile.zero_points + row), hn::Set(Floats(), token_sum),
                          hn::ConvertTo(Floats(), sums[token][i / Tokens]));
      scale = hn::Mul(scale, hn::Set(Floats(), token_scale));
    }
    float* total = tile.sums + token * kPanelRows + row;
    hn::StoreU(hn::MulAdd(sum, scale, hn::LoadU(Floats(), total)), Floats(), total);
  }
}

template <typename Units>
HWY_INLINE void SkipSlices(Tile& tile, int64_t slices) {
  tile.units += slices * Units::kSliceBytes;
  tile.coming += slices * Units::kSliceBytes * tile.num_units;
  tile.scales += slices * 2 * kLanes;
  tile.zero_points += slices * 2 * kLanes;
  tile.sums += slices * 2 * kLanes;
}

// With few tokens a product is memory-bound, so it widens the weights in registers as they arrive.
template <typename Units, int Tokens>
HWY_NOINLINE void AddFewTokens(Tile tile) {
  for (int pass = 0; pass < Tokens; ++pass) {
    AddTile<Units, kSlices / Tokens, Tokens, Prefetch::kWeights>(tile);
    SkipSlices<Units>(tile, kSlices / Tokens);
  }
}

// Takes an even number of tokens through one widened slice, and prefetches `coming_bytes`.
template <typename Steps>
HWY_NOINLINE void AddWidenedSlice(Tile tile, int64_t tokens, int64_t coming_bytes) {
  using Units = WidenedUnits<Steps>;
  constexpr int kTokens = Steps::kTileTokens;
  const int64_t share = CeilDiv(coming_bytes, CeilDiv(tokens, kTokens) * kLineBytes);
  for (; tokens > 0; tokens -= kTokens) {
    for (int64_t i = 0; i < share; ++i, tile.coming += kLineBytes) hwy::Prefetch(tile.coming);
    if (tokens == 2) return AddTile<Units, 1, 2, Prefetch::kTokens>(tile);
    if (tokens == 4 && kTokens > 4) return AddTile<Units, 1, 4, Prefetch::kTokens>(tile);
    AddTile<Units, 1, kTokens, Prefetch::kTokens>(tile);
    tile.tokens += kTokens * tile.token_stride;
    if constexpr (Steps::kStepColumns > 1) tile.token_scales += kTokens;
    tile.sums += kTokens * kPanelRows;
  }
}

// With many tokens it is compute-bound, so each slice is widened once, into a buffer.
template <typename Units>
HWY_NOINLINE void AddManyTokens(Tile tile, int64_t tokens) {
  using Steps = std::conditional_t<Units::kStepColumns == 1, FloatSteps, IntegerSteps>;
  Slice widened[kMaxChunkColumns];
  for (int s = 0; s < kSlices; ++s, SkipSlices<Units>(tile, 1)) {
    for (int64_t unit = 0; unit < tile.num_units; ++unit) {
#pragma GCC unroll 4
      for (int step = 0; step < Units::kSteps; ++step) {
        widened[unit * Units::kSteps + step] =
            Units::Widen(tile.units + unit * tile.unit_stride, step);
      }
    }
    Tile wide = tile;
    wide.units = As<std::byte>(widened);
    wide.unit_stride = sizeof(Slice);
    wide.num_units = tile.num_units * Units::kSteps;
    AddWidenedSlice<Steps>(wide, tokens, tile.num_units * Units::kSliceBytes);
  }
}

template <typename Units>
void ReadChunkHeader(const PanelFormat& format, const std::byte* chunk, float* scales,
                     float* zero_points) {
  const hn::Rebind<uint8_t, Floats> bytes;
  for (int64_t row = 0; row < kPanelRows; row += kLanes) {
    const Vector scale = hn::LoadU(Floats(), As<float>(chunk) + row);
    hn::Store(hn::Mul(scale, hn::Set(Floats(), Units::kScale)), Floats(), scales + row);
    if (!format.has_zero_points) continue;
    const auto zero = hn::LoadU(bytes, As<uint8_t>(chunk) + kPanelRows * sizeof(float) + row);
    hn::Store(hn::ConvertTo(Floats(), hn::PromoteTo(Words(), zero)), Floats(), zero_points + row);
  }
}

template <typename Units>
void AddPanelAs(const Panel& panel, const PackedTokens& in, int64_t first_token, int64_t tokens,
                float* sums) {
  // One token reads the weights in order, so it prefetches just far enough to hide the latency.
  constexpr int64_t kLatencyBytes = 2048;
  const PanelFormat& format = panel.format;
  const int64_t chunk_bytes = format.chunk_bytes() * kPanelRows;
  HWY_ALIGN float scales[kPanelRows];
  HWY_ALIGN float zero_points[kPanelRows];
  std::ranges::fill(scales, 1);
  std::ranges::fill(zero_points, kDefaultZeroPoint);

  for (int64_t chunk = 0, left = in.columns(); left > 0; ++chunk, left -= format.chunk_columns) {
    const std::byte* header = panel.data + chunk * chunk_bytes;
    if (format.header_bytes() > 0) ReadChunkHeader<Units>(format, header, scales, zero_points);
    const std::byte* units = header + format.header_bytes() * kPanelRows;
    for (int term = 0; term < in.terms(); ++term) {
      const Tile tile = {.units = units,
                         .unit_stride = kSlices * Units::kSliceBytes,
                         .num_units = CeilDiv(std::min(left, format.chunk_columns),
                                              Units::kSteps * Units::kStepColumns),
                         .scales = scales,
                         .zero_points = zero_points,
                         .tokens = in.Words(chunk, term, first_token),
                         .token_stride = in.chunk_words(),
                         .token_scales = in.Scale(chunk, term, first_token),
                         .sums = sums,
                         .coming = units + (tokens == 1 ? kLatencyBytes : chunk_bytes)};
      if (tokens == 1) {
        AddFewTokens<Units, 1>(tile);
      } else if (tokens == 2) {
        AddFewTokens<Units, 2>(tile);
      } else if (tokens == 4) {
        AddFewTokens<Units, 4>(tile);
      } else {
        AddManyTokens<Units>(tile, tokens);
      }
    }
  }
}

void AddPanelProduct(const Panel& panel, const PackedTokens& in, int64_t first_token,
                     int64_t tokens, float* sums) {
  auto* add = AddPanelAs<FloatUnits<float>>;
  if (panel.format.dtype == DType::kBf16) add = AddPanelAs<FloatUnits<hwy::bfloat16_t>>;
  if (panel.format.dtype == DType::kFp16) add = AddPanelAs<FloatUnits<hwy::float16_t>>;
  if (panel.format.encoding == Encoding::kFp8) add = AddPanelAs<Fp8Units>;
  if (panel.format.encoding == Encoding::kInt4) add = AddPanelAs<Int4Units>;
  add(panel, in, first_token, tokens, sums);
}

}  // namespace
}  // namespace rondo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo::cpu {

void AddPanelProduct(const Panel& panel, const PackedTokens& in, int64_t first_token,
                     int64_t tokens, float* sums) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(AddPanelProduct)(panel, in, first_token, tokens, sums);
}

}  // namespace rondo::cpu
#endif
