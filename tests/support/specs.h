// The operators that kernel and back-end tests sweep.
#pragma once

#include <vector>

#include "kernels/operator.h"
#include "tests/support/random_operator.h"

namespace rondo::test {

inline constexpr Family kFamilies[] = {Family::kKda,       Family::kGdn,   Family::kGla,
                                       Family::kSimpleGla, Family::kSsd,   Family::kDiagonal,
                                       Family::kMamba1,    Family::kRwkv7, Family::kMamba3};
inline constexpr DType kDTypes[] = {DType::kBf16, DType::kFp16, DType::kFp32};

// A family at the head size of its published models, which the tuned kernels cover.
inline OperatorSpec TunedSpec(Family family, DType dtype, int key_heads, int value_heads) {
  const bool is_narrow = family == Family::kSsd || HasLowRankUpdate(family);
  const int key_dim = family == Family::kMamba1 ? 16 : family == Family::kRwkv7 ? 64 : 128;
  const int value_dim = is_narrow ? 64 : family == Family::kGla ? 256 : 128;
  return MakeSpec(family, dtype, key_heads, value_heads, key_dim, value_dim);
}

// Every family twice: tuned, and at a shape with nothing round about it. Then multi-input ones, and
// some whose keys a chunk scan pads.
inline std::vector<OperatorSpec> TunedAndOddSpecs() {
  std::vector<OperatorSpec> specs;
  for (const Family family : kFamilies) {
    specs.push_back(TunedSpec(family, DType::kBf16, 1, 2));
    specs.push_back(MakeSpec(family, DType::kFp32, 2, 6, 22, 67));
  }
  specs.emplace_back(MakeSpec(Family::kMamba3, DType::kFp32, 2, 4, 22, 67)).mimo_rank = 3;
  specs.emplace_back(TunedSpec(Family::kMamba3, DType::kBf16, 2, 4)).mimo_rank = 4;
  specs.push_back(MakeSpec(Family::kGdn, DType::kBf16, 2, 2, 96, 192));
  specs.push_back(MakeSpec(Family::kKda, DType::kBf16, 1, 2, 64, 128));
  return specs;
}

}  // namespace rondo::test
