// The families of recurrence, each described once. An operator's tensors, parameters, config keys,
// slot, journal and kernels all follow from its family's traits. docs/operators.md has the
// mathematics.
#pragma once

#include <iterator>
#include <string_view>

namespace rondo {

enum class Family { kKda, kGdn, kGla, kSimpleGla, kSsd, kDiagonal, kMamba1, kRwkv7, kMamba3 };

// The granularity of the decay: which elements of the state share one factor in a step.
enum class Decay {
  kPerHead,
  kPerKeyChannel,
  kPerElement,  // Each row of a head has a step size, and each element a learned rate.
};

// What a step adds to the decayed state.
enum class Update {
  kOuterProduct,  // Of the token's value and its key.
  // Queries and keys are normalised, and an update, weighted by beta, replaces what its key held.
  kDeltaRule,
  // Two products. One erases what a second key recalled before the decay, at a rate for each
  // channel, and the other adds the value.
  kEraseAndAdd,
  // A weighted sum of the token's products and the last token's. Keys and queries are first rotated
  // by angles that accumulate.
  kTrapezoid,
};

struct FamilyTraits {
  std::string_view name;
  // The state is one vector of `width` channels, and not a matrix for each head.
  bool vector_state = false;
  Decay decay = Decay::kPerHead;
  Update update = Update::kOuterProduct;
  // The inputs are C, B, x and dt. The last is a step size, which both sets the decay and weights
  // the update, and the output gains D * x.
  bool state_space = false;
};

// In the order of Family.
inline constexpr FamilyTraits kFamilyTraits[] = {
    {.name = "kda", .decay = Decay::kPerKeyChannel, .update = Update::kDeltaRule},
    {.name = "gdn", .update = Update::kDeltaRule},
    {.name = "gla", .decay = Decay::kPerKeyChannel},
    {.name = "simple_gla"},
    {.name = "ssd", .state_space = true},
    {.name = "diagonal", .vector_state = true},
    {.name = "mamba1", .decay = Decay::kPerElement, .state_space = true},
    {.name = "rwkv7", .decay = Decay::kPerKeyChannel, .update = Update::kEraseAndAdd},
    {.name = "mamba3", .update = Update::kTrapezoid, .state_space = true},
};

inline constexpr auto kLastFamily = static_cast<Family>(std::size(kFamilyTraits) - 1);

constexpr std::string_view NameOf(Family family) {
  return kFamilyTraits[static_cast<int>(family)].name;
}

// Device code cannot index the table, so each trait is compiled to a mask of the families with it.
template <auto Trait, auto Value>
inline constexpr unsigned kFamiliesWith = [] {
  unsigned bits = 0;
  for (unsigned i = 0; i < std::size(kFamilyTraits); ++i) {
    // NOLINTNEXTLINE(google-readability-casting): it takes an enum's `Value` for a cast.
    if (kFamilyTraits[i].*Trait == Value) bits |= 1U << i;
  }
  return bits;
}();

template <auto Trait, auto Value = true>
constexpr bool HasTrait(Family family) {
  return (kFamiliesWith<Trait, Value> >> static_cast<int>(family) & 1) != 0;
}

constexpr bool HasVectorState(Family family) {
  return HasTrait<&FamilyTraits::vector_state>(family);
}
constexpr bool HasDeltaRule(Family family) {
  return HasTrait<&FamilyTraits::update, Update::kDeltaRule>(family);
}
constexpr bool ErasesAndAdds(Family family) {
  return HasTrait<&FamilyTraits::update, Update::kEraseAndAdd>(family);
}
constexpr bool IsTrapezoidal(Family family) {
  return HasTrait<&FamilyTraits::update, Update::kTrapezoid>(family);
}
constexpr bool IsStateSpace(Family family) { return HasTrait<&FamilyTraits::state_space>(family); }
constexpr bool HasChannelDecay(Family family) {
  return HasTrait<&FamilyTraits::decay, Decay::kPerKeyChannel>(family);
}
constexpr bool HasElementDecay(Family family) {
  return HasTrait<&FamilyTraits::decay, Decay::kPerElement>(family);
}

// Whether an input weights each update. Such a family also has a choice of gate.
constexpr bool HasBeta(Family family) {
  return !HasTrait<&FamilyTraits::update, Update::kOuterProduct>(family);
}

// Whether a step adds several outer products, with keys that each value head derives for itself.
// See kernels/low_rank.h.
constexpr bool HasLowRankUpdate(Family family) {
  return ErasesAndAdds(family) || IsTrapezoidal(family);
}

// Whether a step is a decay along the keys and some outer products. A chunk of such steps can run
// as matrix products, and a step's journal entry is far cheaper to write and replay than the state
// is to rewrite. The other families rewrite their state at every step, and keep entries only for
// drafts.
constexpr bool IsLinearAttention(Family family) {
  return !HasVectorState(family) && !HasElementDecay(family);
}

}  // namespace rondo
