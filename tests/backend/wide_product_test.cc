// The product of a prefill's rows, in every tiling that its kernel has.
#ifdef RONDO_WITH_CUDA

#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cuda/wide_product/launch.h"
#include "tests/support/on_device.h"
#include "tests/support/program_rig.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using cuda::Epilogue;

struct Variant {
  Epilogue epilogue;
  bool norms;  // Whether WideFusion has an input_norm and an output_norm.
};

// A row has the inputs, a margin, the outputs and another margin.
class WideCase {
 public:
  static constexpr int kMargin = 8;
  static constexpr float kAddendScale = 0.3F;
  static constexpr float kEpsilon = 0.1F;
  static constexpr int kPartColumns = cuda::WideNorm::kPartColumns;

  WideCase(DType dtype, int rows, int inputs, int outputs, Variant variant)
      : dtype_(dtype),
        rows_(rows),
        in_{0, inputs},
        out_{inputs + kMargin, outputs},
        stride_(inputs + outputs + 2 * kMargin),
        pitch_(cuda::WideNorm::PitchFor(rows)),
        epilogue_(variant.epilogue),
        norms_(variant.norms),
        weight_(Random(dtype, int64_t{outputs} * inputs)),
        bias_(Random(dtype, outputs)),
        activations_(Random(dtype, (rows + 1) * stride_)),
        residual_(Random(DType::kFp32, int64_t{rows + 1} * outputs)),
        norm_weight_(Random(DType::kFp32, outputs)),
        in_squares_(Random(DType::kFp32, CeilDiv(inputs, kPartColumns) * pitch_, 0)),
        out_squares_(Random(DType::kFp32, (CeilDiv(outputs, kPartColumns) + 1) * pitch_)) {}

  // The activations, then the residual, and then its squares.
  std::vector<double> Run(const cuda::WideTiling& tiling, const cuda::Gpu& gpu) const {
    const OnDevice weight(weight_);
    const OnDevice bias(bias_);
    const OnDevice activations(activations_);
    const OnDevice residual(residual_);
    const OnDevice norm_weight(norm_weight_);
    const OnDevice in_squares(in_squares_);
    const OnDevice out_squares(out_squares_);
    const cuda::Rows rows = {dtype_, activations.get(), stride_, rows_};
    cuda::WideFusion fusion = {epilogue_, residual.get<float>(), kAddendScale};
    if (norms_) {
      fusion.input_norm = {.squares = in_squares.get<float>(), .epsilon = kEpsilon};
      fusion.output_norm = {out_squares.get<float>(), norm_weight.get<float>(), out_.first};
    }
    EXPECT_EQ(cuda::LaunchWideProduct({weight.get(), bias.get(), rows, in_, rows, out_}, fusion,
                                      tiling, gpu, {.stream = nullptr}),
              cudaSuccess);
    return Join(activations.Download(), residual.Download(), out_squares.Download());
  }

  std::vector<double> Before() const { return Join(activations_, residual_, out_squares_); }

  // Where each of those three ends.
  std::array<size_t, 3> PartEnds() const {
    const size_t activations = (rows_ + 1) * stride_;
    const size_t residual = activations + residual_.size() / sizeof(float);
    return {activations, residual, residual + out_squares_.size() / sizeof(float)};
  }

  std::vector<double> Expected() const {
    const std::vector<double> weight = Widen(dtype_, weight_);
    const std::vector<double> norm_weight = Widen(DType::kFp32, norm_weight_);
    const std::vector<double> factors = InputFactors();
    std::vector<double> all = Before();
    const auto residuals = all.begin() + (rows_ + 1) * stride_;
    const auto squares = residuals + int64_t{rows_ + 1} * out_.count;
    for (int64_t row = 0; row < rows_; ++row) {
      const auto in = all.begin() + row * stride_;
      const auto out = in + out_.first;
      const auto residual = residuals + row * out_.count;
      std::vector<double> sums = Widen(dtype_, bias_);
      for (int64_t i = 0; i < out_.count; ++i) {
        sums[i] +=
            factors[row] * std::inner_product(in, in + in_.count, &weight[i * in_.count], 0.0);
        const int64_t gate = i - out_.count / 2;
        if (epilogue_ == Epilogue::kStore) out[i] = sums[i];
        if (epilogue_ == Epilogue::kAddToResidual) residual[i] += kAddendScale * sums[i];
        if (epilogue_ == Epilogue::kAddToResidual && norms_) {
          out[i] = norm_weight[i] * residual[i];
          double& part = squares[i / kPartColumns * pitch_ + row];
          part = (i % kPartColumns == 0 ? 0 : part) + residual[i] * residual[i];
        }
        if (epilogue_ == Epilogue::kGate && gate >= 0) {
          out[i] = sums[i] * sums[gate] / (1 + std::exp(-sums[gate]));
        }
      }
    }
    return all;
  }

 private:
  std::vector<double> InputFactors() const {
    if (!norms_) return std::vector<double>(rows_, 1);
    const std::vector<double> parts = Widen(DType::kFp32, in_squares_);
    std::vector<double> factors(rows_);
    for (int64_t row = 0; row < rows_; ++row) {
      double squares = 0;
      for (size_t at = row; at < parts.size(); at += pitch_) squares += parts[at];
      factors[row] = 1 / std::sqrt(squares / in_.count + kEpsilon);
    }
    return factors;
  }

  static Bytes Random(DType dtype, int64_t count, float least = -1) {
    std::mt19937 random(count);
    std::uniform_real_distribution<float> uniform(least, 1);
    Bytes bytes(count * SizeOf(dtype));
    for (int64_t i = 0; i < count; ++i) StoreElement(dtype, uniform(random), bytes.data(), i);
    return bytes;
  }

  std::vector<double> Join(const Bytes& activations, const Bytes& residual,
                           const Bytes& squares) const {
    std::vector<double> all = Widen(dtype_, activations);
    for (const Bytes* floats : {&residual, &squares}) {
      const std::vector<double> rest = Widen(DType::kFp32, *floats);
      all.insert(all.end(), rest.begin(), rest.end());
    }
    return all;
  }

  DType dtype_;
  int rows_;
  Columns in_;
  Columns out_;
  int64_t stride_;
  int64_t pitch_;
  Epilogue epilogue_;
  bool norms_;
  Bytes weight_;
  Bytes bias_;
  Bytes activations_;
  Bytes residual_;
  Bytes norm_weight_;
  Bytes in_squares_;
  Bytes out_squares_;
};

class WideProductTest : public testing::TestWithParam<Variant> {
 protected:
  void SetUp() override { NeedGpu(); }
};

// No size fills its last tile. The launcher is told of only four multiprocessors, so that a block
// takes several tiles. With 72 inputs a tile has fewer steps along K than the block needs to store
// the previous tile, and with 1,288 it has more than the ring of pipeline stages holds.
TEST_P(WideProductTest, EveryTilingMatchesFloat64WithTheSameBitsAndWritesNothingElse) {
  const cuda::Gpu gpu = {FirstGpu().compute_capability, 4};
  if (!cuda::HasWideProduct(DType::kBf16, {}, {}, gpu)) GTEST_SKIP() << "needs Hopper";
  for (const WideCase& c : {WideCase(DType::kBf16, 1, 8, 16, GetParam()),
                            WideCase(DType::kFp16, 2100, 72, 112, GetParam()),
                            WideCase(DType::kBf16, 141, 1288, 1072, GetParam())}) {
    const std::vector<cuda::WideTiling> tilings = cuda::WideTilings(GetParam().epilogue);
    const std::vector<double> got = c.Run(tilings.front(), gpu);
    const std::vector<double> before = c.Before();
    const std::vector<double> expected = c.Expected();
    // The parts differ in scale, so each is judged by itself.
    for (size_t i = 0; const size_t end : c.PartEnds()) {
      std::vector<double> got_results;
      std::vector<double> expected_results;
      for (; i < end; ++i) {
        if (expected[i] == before[i]) {
          ASSERT_EQ(got[i], before[i]) << i;
        } else {
          got_results.push_back(got[i]);
          expected_results.push_back(expected[i]);
        }
      }
      EXPECT_EQ(FindMismatch(got_results, expected_results, 1, 5e-3), std::nullopt);
    }
    for (const cuda::WideTiling& tiling : tilings) {
      EXPECT_TRUE(c.Run(tiling, gpu) == got)
          << tiling.rows << " x " << tiling.outputs << " in clusters of " << tiling.cluster_rows
          << " x " << tiling.cluster_outputs;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Epilogues, WideProductTest,
                         testing::Values(Variant{Epilogue::kStore, false},
                                         Variant{Epilogue::kGate, true},
                                         Variant{Epilogue::kAddToResidual, false},
                                         Variant{Epilogue::kAddToResidual, true}));

}  // namespace
}  // namespace rondo::test

#endif
