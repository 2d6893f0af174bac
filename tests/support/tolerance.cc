#include "tests/support/tolerance.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"

namespace rondo::test {
namespace {

struct Norms {
  double error = 0;
  double expected = 0;
};

Norms NormsOf(std::span<const double> got, std::span<const double> expected) {
  Norms squares;
  for (size_t i = 0; i < got.size(); ++i) {
    squares.error += (got[i] - expected[i]) * (got[i] - expected[i]);
    squares.expected += expected[i] * expected[i];
  }
  return {std::sqrt(squares.error), std::sqrt(squares.expected)};
}

}  // namespace

Tolerance RecurrentTolerance(DType dtype) {
  return {.output = dtype == DType::kFp32 ? 1e-4 : 3e-3, .state = 1e-4};
}

std::vector<double> Widen(DType dtype, std::span<const std::byte> data) {
  std::vector<double> values(data.size() / SizeOf(dtype));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = LoadElement(dtype, data.data(), i);
  return values;
}

std::vector<double> Widen(std::span<const float> values) { return {values.begin(), values.end()}; }

std::optional<std::string> FindMismatch(std::span<const double> got,
                                        std::span<const double> expected, int64_t rows,
                                        double limit) {
  if (got.size() != expected.size()) {
    return absl::StrFormat("%d values, expected %d", got.size(), expected.size());
  }
  if (got.empty()) return std::nullopt;

  const Norms whole = NormsOf(got, expected);
  // An infinite norm would make the limits below infinite too.
  if (!std::isfinite(whole.expected)) return "the expected values are not all finite";
  const size_t row_size = got.size() / rows;
  for (int64_t row = 0; row < rows; ++row) {
    const Norms part =
        NormsOf(got.subspan(row * row_size, row_size), expected.subspan(row * row_size, row_size));
    // A row whose terms happen to cancel is judged against a share of the typical row instead.
    const double scale = std::max(part.expected, 0.25 * whole.expected / std::sqrt(rows));
    if (!(part.error <= 3 * limit * scale)) {
      return absl::StrFormat("row %d of %d errs by %g (the whole by %g); the limit is 3 * %g", row,
                             rows, part.error / scale, whole.error / whole.expected, limit);
    }
  }
  if (!(whole.error <= limit * whole.expected)) {
    return absl::StrFormat("error %g exceeds %g", whole.error / whole.expected, limit);
  }
  return std::nullopt;
}

}  // namespace rondo::test
