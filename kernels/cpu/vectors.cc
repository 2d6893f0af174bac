#include "kernels/cpu/vectors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vectors.cc"
#include "hwy/foreach_target.h"  // Compiles this file again for each instruction set.
// The rest of Highway must follow it.
#include "hwy/cache_control.h"
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

constexpr size_t kLineFloats = 16;  // In a line of the cache.

// The lanes of one vector within an array. In the last one, missing lanes load as zeros.
template <bool Whole>
struct Lanes {
  size_t first;
  size_t count;

  template <typename T>
  HWY_INLINE auto Load(const T* array) const {
    const hn::Rebind<T, Floats> tag;
    return Whole ? hn::LoadU(tag, array + first) : hn::LoadN(tag, array + first, count);
  }

  template <typename V, typename T>
  HWY_INLINE void Store(V vector, T* array) const {
    const hn::Rebind<T, Floats> tag;
    Whole ? hn::StoreU(vector, tag, array + first) : hn::StoreN(vector, tag, array + first, count);
  }
};

template <typename Body>
HWY_INLINE void ForEachVector(size_t size, Body body) {
  const size_t width = hn::Lanes(Floats());
  size_t first = 0;
  for (; first + width <= size; first += width) body(Lanes<true>{first, width});
  if (first < size) body(Lanes<false>{first, size - first});
}

// Wire data may sit at any address, so 16-bit values are loaded and stored as bytes.
template <typename Half>
void WidenHalves(const std::byte* from, std::span<float> to) {
  const hn::Rebind<Half, Floats> halves;
  const hn::Repartition<uint8_t, decltype(halves)> bytes;
  ForEachVector(to.size(), [&]<bool Whole>(Lanes<Whole> lanes) HWY_ATTR {
    const auto* at = reinterpret_cast<const uint8_t*>(from) + lanes.first * sizeof(Half);
    const auto x = Whole ? hn::LoadU(bytes, at) : hn::LoadN(bytes, at, lanes.count * sizeof(Half));
    lanes.Store(hn::PromoteTo(Floats(), hn::BitCast(halves, x)), to.data());
  });
}

template <typename Half>
void NarrowToHalves(std::span<const float> from, std::byte* to) {
  const hn::Rebind<Half, Floats> halves;
  const hn::Repartition<uint8_t, decltype(halves)> bytes;
  ForEachVector(from.size(), [&]<bool Whole>(Lanes<Whole> lanes) HWY_ATTR {
    auto* at = reinterpret_cast<uint8_t*>(to) + lanes.first * sizeof(Half);
    const auto x = hn::BitCast(bytes, hn::DemoteTo(halves, lanes.Load(from.data())));
    Whole ? hn::StoreU(x, bytes, at) : hn::StoreN(x, bytes, at, lanes.count * sizeof(Half));
  });
}

// Floats of any format sort as integers do, once the negative ones have had their magnitudes
// inverted, and NaNs then lie beyond the infinities. So nothing needs to be widened.
template <typename Integer>
Extremes ExtremesAs(DType dtype, std::span<const std::byte> data) {
  constexpr auto kMagnitude = hwy::LimitsMax<Integer>();
  const auto flip = [](Integer x) { return static_cast<Integer>(x < 0 ? x ^ kMagnitude : x); };
  const hn::ScalableTag<Integer> tag;
  const hn::Repartition<uint8_t, decltype(tag)> bytes;

  auto lows = hn::Set(tag, hwy::LimitsMax<Integer>());
  auto highs = hn::Set(tag, hwy::LimitsMin<Integer>());
  size_t at = 0;
  for (; at + hn::Lanes(bytes) <= data.size(); at += hn::Lanes(bytes)) {
    const auto x = hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(&data[at])));
    const auto keys = hn::Xor(x, hn::And(hn::BroadcastSignBit(x), hn::Set(tag, kMagnitude)));
    lows = hn::Min(lows, keys);
    highs = hn::Max(highs, keys);
  }
  Integer low = hn::ReduceMin(tag, lows);
  Integer high = hn::ReduceMax(tag, highs);
  for (Integer x = 0; at < data.size(); at += sizeof(x)) {
    std::memcpy(&x, &data[at], sizeof(x));
    low = std::min(low, flip(x));
    high = std::max(high, flip(x));
  }
  const Integer found[] = {flip(low), flip(high)};
  const auto* elements = reinterpret_cast<const std::byte*>(found);
  return {LoadElement(dtype, elements, 0), LoadElement(dtype, elements, 1)};
}

int FloatLanes() { return static_cast<int>(hn::Lanes(Floats())); }

void Widen(DType dtype, const std::byte* from, std::span<float> to) {
  if (dtype == DType::kBf16) return WidenHalves<hwy::bfloat16_t>(from, to);
  if (dtype == DType::kFp16) return WidenHalves<hwy::float16_t>(from, to);
  std::memcpy(to.data(), from, to.size_bytes());
}

void Narrow(DType dtype, std::span<const float> from, std::byte* to) {
  if (dtype == DType::kBf16) return NarrowToHalves<hwy::bfloat16_t>(from, to);
  if (dtype == DType::kFp16) return NarrowToHalves<hwy::float16_t>(from, to);
  std::memcpy(to, from.data(), from.size_bytes());
}

Extremes FindExtremes(DType dtype, std::span<const std::byte> data) {
  return dtype == DType::kFp32 ? ExtremesAs<int32_t>(dtype, data)
                               : ExtremesAs<int16_t>(dtype, data);
}

void ApplySigmoid(std::span<float> values, bool times_x) {
  const Floats tag;
  const Vector one = hn::Set(tag, 1);
  ForEachVector(values.size(), [&](auto lanes) HWY_ATTR {
    const Vector x = lanes.Load(values.data());
    // exp(-|x|), which cannot overflow.
    const Vector small = hn::Exp(tag, hn::Neg(hn::Abs(x)));
    const Vector sigmoid =
        hn::Div(hn::IfThenElse(hn::IsNegative(x), small, one), hn::Add(one, small));
    // Highway's exponential turns NaN into 0.
    lanes.Store(times_x ? hn::Mul(x, sigmoid) : hn::IfThenElse(hn::IsNaN(x), x, sigmoid),
                values.data());
  });
}

void AddProducts(const float* a, const float* b, std::span<float> sums) {
  ForEachVector(sums.size(), [&](auto lanes) HWY_ATTR {
    lanes.Store(hn::MulAdd(lanes.Load(a), lanes.Load(b), lanes.Load(sums.data())), sums.data());
  });
}

double SumOfSquares(std::span<const float> values) {
  const hn::Repartition<double, Floats> tag;
  auto lower = hn::Zero(tag);
  auto upper = hn::Zero(tag);
  ForEachVector(values.size(), [&](auto lanes) HWY_ATTR {
    const Vector x = lanes.Load(values.data());
    lower = hn::MulAdd(hn::PromoteLowerTo(tag, x), hn::PromoteLowerTo(tag, x), lower);
    upper = hn::MulAdd(hn::PromoteUpperTo(tag, x), hn::PromoteUpperTo(tag, x), upper);
  });
  return hn::ReduceSum(tag, hn::Add(lower, upper));
}

double SumOfExponentials(std::span<const float> values, double largest) {
  const hn::ScalableTag<double> tag;
  const hn::Rebind<float, decltype(tag)> floats;
  auto sums = hn::Zero(tag);
  size_t at = 0;
  for (; at + hn::Lanes(tag) <= values.size(); at += hn::Lanes(tag)) {
    const auto x = hn::PromoteTo(tag, hn::LoadU(floats, &values[at]));
    sums = hn::Add(sums, hn::Exp(tag, hn::Sub(x, hn::Set(tag, largest))));
  }
  double sum = hn::ReduceSum(tag, sums);
  for (const float value : values.subspan(at)) sum += std::exp(value - largest);
  return sum;
}

IntegerScale QuantizeToInt16(std::span<float> values, int16_t* integers) {
  const Floats tag;
  Vector largest = hn::Zero(tag);
  Vector poison = hn::Zero(tag);  // NaN unless all are finite.
  ForEachVector(values.size(), [&](auto lanes) HWY_ATTR {
    largest = hn::Max(largest, hn::Abs(lanes.Load(values.data())));
    poison = hn::MulAdd(lanes.Load(values.data()), hn::Zero(tag), poison);
  });
  const float scale = std::max(hn::ReduceMax(tag, largest) / std::numeric_limits<int16_t>::max(),
                               std::numeric_limits<float>::min());
  Vector sum = hn::Zero(tag);
  ForEachVector(values.size(), [&](auto lanes) HWY_ATTR {
    const Vector value = lanes.Load(values.data());
    const auto nearest = hn::NearestInt(hn::Mul(value, hn::Set(tag, 1 / scale)));
    lanes.Store(hn::DemoteTo(hn::Rebind<int16_t, Floats>(), nearest), integers);
    const Vector multiple = hn::ConvertTo(tag, nearest);
    lanes.Store(hn::NegMulAdd(multiple, hn::Set(tag, scale), value), values.data());
    sum = hn::Add(sum, multiple);
  });
  return {scale + hn::ReduceSum(tag, poison), hn::ReduceSum(tag, sum)};
}

// Calls body<Rows>(first_row) for each block. The rows of a block share their loads of a key, and
// hide the latency of each other's sums.
template <int BlockRows, typename Body>
HWY_INLINE void ForEachBlockOfRows(int64_t rows, Body body) {
  int64_t first = 0;
  for (; first + BlockRows <= rows; first += BlockRows) {
    body.template operator()<BlockRows>(first);
  }
  for (; first < rows; ++first) body.template operator()<1>(first);
}

template <typename L>
HWY_INLINE Vector LoadDecay(L lanes, const HeadState& state, const float* decay) {
  return state.channel_decay ? lanes.Load(decay) : hn::Set(Floats(), *decay);
}

HWY_INLINE Vector Updated(Vector s, Vector decay, Vector key, float update) {
  return hn::MulAdd(key, hn::Set(Floats(), update), hn::Mul(s, decay));
}

void Replay(HeadState state, const float* base_state, std::span<const JournalEntry> entries) {
  ForEachBlockOfRows<8>(state.rows, [&]<int Rows>(int64_t first) HWY_ATTR {
    const float* from = base_state + first * state.pitch;
    float* to = state.data + first * state.pitch;
    ForEachVector(state.pitch, [&](auto lanes) HWY_ATTR {
      // The base state is not in cache, and the hardware prefetcher cannot follow this order.
      const float* coming = from + Rows * (2 * state.pitch + lanes.first);
      for (size_t i = 0; i < Rows * lanes.count; i += kLineFloats) hwy::Prefetch(coming + i);

      Vector s[Rows];
      for (int64_t r = 0; r < Rows; ++r) s[r] = lanes.Load(from + r * state.pitch);
      for (const JournalEntry& entry : entries) {
        const Vector decay = LoadDecay(lanes, state, entry.decay);
        const Vector key = lanes.Load(entry.key);
        for (int64_t r = 0; r < Rows; ++r) {
          s[r] = Updated(s[r], decay, key, entry.updates[first + r]);
        }
      }
      for (int64_t r = 0; r < Rows; ++r) lanes.Store(s[r], to + r * state.pitch);
    });
  });
}

void MultiplyRows(HeadState state, const float* vector, float* products) {
  const Floats tag;
  ForEachBlockOfRows<8>(state.rows, [&]<int Rows>(int64_t first) HWY_ATTR {
    Vector sums[Rows];
    for (Vector& sum : sums) sum = hn::Zero(tag);
    ForEachVector(state.pitch, [&](auto lanes) HWY_ATTR {
      const Vector x = lanes.Load(vector);
      for (int64_t r = 0; r < Rows; ++r) {
        sums[r] = hn::MulAdd(lanes.Load(state.data + (first + r) * state.pitch), x, sums[r]);
      }
    });
    for (int64_t r = 0; r < Rows; ++r) products[first + r] = hn::ReduceSum(tag, sums[r]);
  });
}

void TakeStep(HeadState state, Step step, float* updates, float* outputs) {
  const Floats tag;
  ForEachBlockOfRows<4>(state.rows, [&]<int Rows>(int64_t first) HWY_ATTR {
    float* const block = state.data + first * state.pitch;
    Vector sums[Rows];
    for (Vector& sum : sums) sum = hn::Zero(tag);
    if (step.delta_rule) {
      ForEachVector(state.pitch, [&](auto lanes) HWY_ATTR {
        const Vector decay = LoadDecay(lanes, state, step.decay);
        const Vector key = lanes.Load(step.key);
        for (int64_t r = 0; r < Rows; ++r) {
          sums[r] = hn::MulAdd(hn::Mul(lanes.Load(block + r * state.pitch), decay), key, sums[r]);
        }
      });
    }
    float update[Rows];
    for (int64_t r = 0; r < Rows; ++r) {
      const float recalled = step.delta_rule ? hn::ReduceSum(tag, sums[r]) : 0;
      update[r] = step.beta * (step.values[first + r] - recalled);
      sums[r] = hn::Zero(tag);
    }

    ForEachVector(state.pitch, [&](auto lanes) HWY_ATTR {
      const Vector decay = LoadDecay(lanes, state, step.decay);
      const Vector key = lanes.Load(step.key);
      const Vector query = lanes.Load(step.query);
      for (int64_t r = 0; r < Rows; ++r) {
        const Vector s = Updated(lanes.Load(block + r * state.pitch), decay, key, update[r]);
        lanes.Store(s, block + r * state.pitch);
        sums[r] = hn::MulAdd(s, query, sums[r]);
      }
    });
    for (int64_t r = 0; r < Rows; ++r) {
      updates[first + r] = update[r];
      outputs[first + r] = hn::ReduceSum(tag, sums[r]) + step.skip * step.values[first + r];
    }
  });
}

void ApplySoftplus(std::span<float> values) {
  const Floats tag;
  ForEachVector(values.size(), [&](auto lanes) HWY_ATTR {
    const Vector x = lanes.Load(values.data());
    const Vector rest = hn::Log1p(tag, hn::Exp(tag, hn::Neg(hn::Abs(x))));
    lanes.Store(hn::Add(hn::IfThenZeroElse(hn::Lt(x, hn::Zero(tag)), x), rest), values.data());
  });
}

void TakeSelectiveStep(HeadState state, const SelectiveStep& step, float* outputs) {
  const Floats tag;
  for (int64_t row = 0; row < state.rows; ++row) {
    float* s = state.data + row * state.pitch;
    const float* rates = step.rates + row * state.pitch;
    Vector sums = hn::Zero(tag);
    ForEachVector(state.pitch, [&](auto lanes) HWY_ATTR {
      const Vector decay = hn::Exp(tag, hn::Mul(lanes.Load(rates), hn::Set(tag, -step.sizes[row])));
      const Vector updated = hn::MulAdd(lanes.Load(step.key), hn::Set(tag, step.updates[row]),
                                        hn::Mul(lanes.Load(s), decay));
      lanes.Store(updated, s);
      sums = hn::MulAdd(updated, lanes.Load(step.query), sums);
    });
    outputs[row] = hn::ReduceSum(tag, sums);
  }
}

void Blend(std::span<float> state, const float* gate, const float* input) {
  ForEachVector(state.size(), [&](auto lanes) HWY_ATTR {
    const Vector g = lanes.Load(gate);
    const Vector keep = hn::Sub(hn::Set(Floats(), 1), g);
    lanes.Store(hn::MulAdd(keep, lanes.Load(state.data()), hn::Mul(g, lanes.Load(input))),
                state.data());
  });
}

}  // namespace
}  // namespace rondo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo::cpu {

std::string_view InstructionSet() {
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  return hwy::TargetName(usable & -usable);  // Better targets have lower bits.
}

int FloatLanes() {
  HWY_EXPORT(FloatLanes);
  return HWY_DYNAMIC_DISPATCH(FloatLanes)();
}

void Widen(DType dtype, const std::byte* from, std::span<float> to) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Widen)(dtype, from, to);
}

void Narrow(DType dtype, std::span<const float> from, std::byte* to) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Narrow)(dtype, from, to);
}

Extremes FindExtremes(DType dtype, std::span<const std::byte> data) {
  HWY_EXPORT(FindExtremes);
  return HWY_DYNAMIC_DISPATCH(FindExtremes)(dtype, data);
}

void ApplySigmoid(std::span<float> values, bool times_x) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(ApplySigmoid)(values, times_x);
}

void AddProducts(const float* a, const float* b, std::span<float> sums) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(AddProducts)(a, b, sums);
}

double SumOfSquares(std::span<const float> values) {
  HWY_EXPORT(SumOfSquares);
  return HWY_DYNAMIC_DISPATCH(SumOfSquares)(values);
}

double SumOfExponentials(std::span<const float> values, double largest) {
  HWY_EXPORT(SumOfExponentials);
  return HWY_DYNAMIC_DISPATCH(SumOfExponentials)(values, largest);
}

IntegerScale QuantizeToInt16(std::span<float> values, int16_t* integers) {
  HWY_EXPORT(QuantizeToInt16);
  return HWY_DYNAMIC_DISPATCH(QuantizeToInt16)(values, integers);
}

void Replay(HeadState state, const float* base_state, std::span<const JournalEntry> entries) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Replay)(state, base_state, entries);
}

void MultiplyRows(HeadState state, const float* vector, float* products) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(MultiplyRows)(state, vector, products);
}

void TakeStep(HeadState state, Step step, float* updates, float* outputs) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(TakeStep)(state, step, updates, outputs);
}

void ApplySoftplus(std::span<float> values) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(ApplySoftplus)(values);
}

void TakeSelectiveStep(HeadState state, const SelectiveStep& step, float* outputs) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(TakeSelectiveStep)(state, step, outputs);
}

void Blend(std::span<float> state, const float* gate, const float* input) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Blend)(state, gate, input);
}

}  // namespace rondo::cpu
#endif
