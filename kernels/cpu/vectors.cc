#include "kernels/cpu/vectors.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vectors.cc"
#include "hwy/foreach_target.h"  // Compiles this file again for each instruction set.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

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

// Wire data may sit at any address, so 16-bit values pass through an aligned buffer.
constexpr size_t kBufferElements = 512;

template <typename Half>
void WidenHalves(const std::byte* from, std::span<float> to) {
  HWY_ALIGN Half buffer[kBufferElements];
  for (size_t at = 0; at < to.size(); at += kBufferElements) {
    const size_t size = std::min(kBufferElements, to.size() - at);
    hwy::CopyBytes(from + at * sizeof(Half), buffer, size * sizeof(Half));
    ForEachVector(size, [&](auto lanes) HWY_ATTR {
      lanes.Store(hn::PromoteTo(Floats(), lanes.Load(buffer)), &to[at]);
    });
  }
}

template <typename Half>
void NarrowToHalves(std::span<const float> from, std::byte* to) {
  HWY_ALIGN Half buffer[kBufferElements];
  for (size_t at = 0; at < from.size(); at += kBufferElements) {
    const size_t size = std::min(kBufferElements, from.size() - at);
    ForEachVector(size, [&](auto lanes) HWY_ATTR {
      lanes.Store(hn::DemoteTo(hn::Rebind<Half, Floats>(), lanes.Load(&from[at])), buffer);
    });
    hwy::CopyBytes(buffer, to + at * sizeof(Half), size * sizeof(Half));
  }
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

template <typename L>
HWY_INLINE Vector UpdateLanes(L lanes, float* row, const float* decay, const float* key,
                              float update) {
  const Vector decayed = hn::Mul(lanes.Load(row), lanes.Load(decay));
  const Vector updated = hn::MulAdd(lanes.Load(key), hn::Set(Floats(), update), decayed);
  lanes.Store(updated, row);
  return updated;
}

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

void Replay(HeadState state, const float* decay, const float* key, const float* updates) {
  float* row = state.data;
  for (int r = 0; r < state.rows; ++r, row += state.pitch) {
    const float update = updates[r];
    ForEachVector(state.pitch,
                  [&](auto lanes) HWY_ATTR { UpdateLanes(lanes, row, decay, key, update); });
  }
}

void TakeStep(HeadState state, const Step& step, float* updates, float* outputs) {
  const Floats tag;
  float* row = state.data;
  for (int r = 0; r < state.rows; ++r, row += state.pitch) {
    Vector recalled = hn::Zero(tag);
    if (step.delta_rule) {
      ForEachVector(state.pitch, [&](auto lanes) HWY_ATTR {
        const Vector decayed = hn::Mul(lanes.Load(row), lanes.Load(step.decay));
        recalled = hn::MulAdd(decayed, lanes.Load(step.key), recalled);
      });
    }
    const float update = step.beta * (step.values[r] - hn::ReduceSum(tag, recalled));

    Vector output = hn::Zero(tag);
    ForEachVector(state.pitch, [&](auto lanes) HWY_ATTR {
      output = hn::MulAdd(UpdateLanes(lanes, row, step.decay, step.key, update),
                          lanes.Load(step.query), output);
    });
    updates[r] = update;
    outputs[r] = hn::ReduceSum(tag, output) + step.skip * step.values[r];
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

void Replay(HeadState state, const float* decay, const float* key, const float* updates) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Replay)(state, decay, key, updates);
}

void TakeStep(HeadState state, const Step& step, float* updates, float* outputs) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(TakeStep)(state, step, updates, outputs);
}

void Blend(std::span<float> state, const float* gate, const float* input) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Blend)(state, gate, input);
}

}  // namespace rondo::cpu
#endif
