// The product of a prefill's rows, in every tiling that its kernel has.
#ifdef RONDO_WITH_CUDA

#include <cmath>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cuda/wide_product/launch.h"
#include "server/backend/cuda/handles.h"
#include "tests/support/program_rig.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using cuda::Epilogue;

// A row has the inputs, a margin, the outputs and another margin.
class WideCase {
 public:
  static constexpr int kMargin = 8;
  static constexpr float kAddendScale = 0.3F;

  WideCase(DType dtype, int rows, int inputs, int outputs, Epilogue epilogue)
      : dtype_(dtype),
        rows_(rows),
        in_{0, inputs},
        out_{inputs + kMargin, outputs},
        stride_(inputs + outputs + 2 * kMargin),
        epilogue_(epilogue),
        weight_(Random(dtype, int64_t{outputs} * inputs)),
        bias_(Random(dtype, outputs)),
        activations_(Random(dtype, (rows + 1) * stride_)),
        residual_(Random(DType::kFp32, int64_t{rows + 1} * outputs)) {}

  // The activations, and then the residual.
  std::vector<double> Run(const cuda::WideTiling& tiling, const cuda::Gpu& gpu) const {
    const auto upload = [](const Bytes& bytes) {
      return cuda::Upload(std::span(bytes), "a test").value();
    };
    const auto download = [](const cuda::DeviceArray<std::byte>& array, size_t size) {
      Bytes bytes(size);
      EXPECT_EQ(cudaMemcpy(bytes.data(), array.get(), size, cudaMemcpyDeviceToHost), cudaSuccess);
      return bytes;
    };
    const auto weight = upload(weight_);
    const auto bias = upload(bias_);
    const auto activations = upload(activations_);
    const auto residual = upload(residual_);
    const cuda::Rows rows = {dtype_, activations.get(), stride_, rows_};
    EXPECT_EQ(
        cuda::LaunchWideProduct({weight.get(), bias.get(), rows, in_, rows, out_},
                                {epilogue_, reinterpret_cast<float*>(residual.get()), kAddendScale},
                                tiling, gpu, {.stream = nullptr}),
        cudaSuccess);
    return Join(download(activations, activations_.size()), download(residual, residual_.size()));
  }

  std::vector<double> Before() const { return Join(activations_, residual_); }

  std::vector<double> Expected() const {
    const std::vector<double> weight = Widen(dtype_, weight_);
    std::vector<double> all = Before();
    for (int64_t row = 0; row < rows_; ++row) {
      const auto in = all.begin() + row * stride_;
      const auto out = in + out_.first;
      const auto residual = all.begin() + (rows_ + 1) * stride_ + row * out_.count;
      std::vector<double> sums = Widen(dtype_, bias_);
      for (int64_t i = 0; i < out_.count; ++i) {
        sums[i] = std::inner_product(in, in + in_.count, &weight[i * in_.count], sums[i]);
        const int64_t gate = i - out_.count / 2;
        if (epilogue_ == Epilogue::kStore) out[i] = sums[i];
        if (epilogue_ == Epilogue::kAddToResidual) residual[i] += kAddendScale * sums[i];
        if (epilogue_ == Epilogue::kGate && gate >= 0) {
          out[i] = sums[i] * sums[gate] / (1 + std::exp(-sums[gate]));
        }
      }
    }
    return all;
  }

 private:
  static Bytes Random(DType dtype, int64_t count) {
    std::mt19937 random(count);
    std::uniform_real_distribution<float> uniform(-1, 1);
    Bytes bytes(count * SizeOf(dtype));
    for (int64_t i = 0; i < count; ++i) StoreElement(dtype, uniform(random), bytes.data(), i);
    return bytes;
  }

  std::vector<double> Join(const Bytes& activations, const Bytes& residual) const {
    std::vector<double> all = Widen(dtype_, activations);
    const std::vector<double> rest = Widen(DType::kFp32, residual);
    all.insert(all.end(), rest.begin(), rest.end());
    return all;
  }

  DType dtype_;
  int rows_;
  Columns in_;
  Columns out_;
  int64_t stride_;
  Epilogue epilogue_;
  Bytes weight_;
  Bytes bias_;
  Bytes activations_;
  Bytes residual_;
};

class WideProductTest : public testing::TestWithParam<Epilogue> {
 protected:
  void SetUp() override { NeedGpu(); }
};

// No size fills its last tile. On a GPU that seems to have four multiprocessors, a block takes
// several tiles: with fewer steps than it needs to write one, and with more than its ring holds.
TEST_P(WideProductTest, EveryTilingMatchesFloat64WithTheSameBitsAndWritesNothingElse) {
  cudaDeviceProp properties;
  ASSERT_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
  const cuda::Gpu gpu = {cuda::GpuOf(properties).compute_capability, 4};
  if (!cuda::HasWideProduct(DType::kBf16, {}, {}, gpu)) GTEST_SKIP() << "needs Hopper";
  for (const WideCase& c : {WideCase(DType::kBf16, 1, 8, 16, GetParam()),
                            WideCase(DType::kFp16, 2100, 72, 112, GetParam()),
                            WideCase(DType::kBf16, 141, 1288, 1072, GetParam())}) {
    const std::vector<cuda::WideTiling> tilings = cuda::WideTilings(GetParam());
    const std::vector<double> got = c.Run(tilings.front(), gpu);
    const std::vector<double> before = c.Before();
    const std::vector<double> expected = c.Expected();
    std::vector<double> got_results;
    std::vector<double> expected_results;
    for (size_t i = 0; i < got.size(); ++i) {
      if (expected[i] == before[i]) {
        ASSERT_EQ(got[i], before[i]) << i;
      } else {
        got_results.push_back(got[i]);
        expected_results.push_back(expected[i]);
      }
    }
    EXPECT_EQ(FindMismatch(got_results, expected_results, 1, 5e-3), std::nullopt);
    for (const cuda::WideTiling& tiling : tilings) {
      EXPECT_TRUE(c.Run(tiling, gpu) == got)
          << tiling.rows << " x " << tiling.outputs << " in clusters of " << tiling.cluster_rows
          << " x " << tiling.cluster_outputs;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Epilogues, WideProductTest,
                         testing::Values(Epilogue::kStore, Epilogue::kGate,
                                         Epilogue::kAddToResidual));

}  // namespace
}  // namespace rondo::test

#endif
