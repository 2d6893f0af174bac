// The accuracy that docs/operators.md promises, and how it is measured.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/dtype.h"

namespace rondo::test {

// Limits on |got - expected| / |expected|, in the Euclidean norm.
struct Tolerance {
  double output;
  double state;
};

// For a token-by-token kernel, and for a chunk scan on tensor cores.
Tolerance RecurrentTolerance(DType dtype);
inline constexpr Tolerance kTensorCoreTolerance{.output = 1e-2, .state = 1e-2};

std::vector<double> Widen(DType dtype, std::span<const std::byte> data);
std::vector<double> Widen(std::span<const float> values);

// Describes the mismatch, if there is one. `rows` equal parts (tokens, or heads) are also judged
// one by one, at three times the limit, so that one bad token cannot hide among many good ones.
// NaN and infinity never pass, on either side.
std::optional<std::string> FindMismatch(std::span<const double> got,
                                        std::span<const double> expected, int64_t rows,
                                        double limit);

}  // namespace rondo::test
