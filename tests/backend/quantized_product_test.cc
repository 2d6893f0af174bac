// The GPU's products with quantised weights, against float64.
#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "server/backend/cuda/quantized_gemm.h"
#include "tests/backend/subject.h"
#include "tests/model/random_quantized.h"
#include "tests/support/random_matrix.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

// A matrix on the GPU, and some rows for it to multiply. To "widen" the matrix is to dequantise it
// into scratch memory. Without `may_widen` there is none, so the kernel must read the codes.
class QuantizedProduct {
 public:
  static constexpr int kRows = 67;
  static constexpr int kLongPrefill = 16 * kRows;  // Rows, which repeat the first kRows.

  QuantizedProduct(const RandomMatrix& weights, DType dtype, cuda::Gemm& gemm,
                   bool may_widen = true)
      : dtype_(dtype),
        outputs_(static_cast<int>(weights.matrix().rows())),
        inputs_(static_cast<int>(weights.matrix().columns)),
        in_stride_(RoundUp(inputs_, kColumnAlignment) + 128),
        out_stride_(RoundUp(outputs_, kColumnAlignment) + kColumnAlignment),
        matrix_(owner_.Add(weights.matrix(), dtype, [](int64_t) {}).value()),
        gemm_(gemm, matrix_, may_widen ? owner_.scratch() : nullptr) {
    std::mt19937 random(1);
    Bytes in(kRows * in_stride_ * SizeOf(dtype), std::byte{0xff});  // NaN past the inputs.
    std::vector<float> values(int64_t{kRows} * inputs_);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t at = i / inputs_ * in_stride_ + i % inputs_;
      StoreElement(dtype, std::normal_distribution<float>()(random), in.data(), at);
      values[i] = LoadElement(dtype, in.data(), at);
    }
    in.resize(in.size() / kRows * kLongPrefill);
    const int64_t period = kRows * in_stride_ * SizeOf(dtype);
    for (int64_t at = period; at < std::ssize(in); at += period)
      std::copy_n(in.begin(), period, in.begin() + at);
    in_ = cuda::Upload<std::byte>(in, "a test").value();
    expected_ = weights.Multiply(values);
  }

  // Multiplies `rows` rows, compares them with float64, and returns the results of the first
  // `kept`.
  std::vector<double> Check(int rows, Phase phase, int kept = 1) const {
    Bytes bytes((rows + 1) * out_stride_ * SizeOf(dtype_), std::byte{0xff});
    const auto out = cuda::Upload<std::byte>(bytes, "a test").value();
    const cuda::Product product = {.in = {dtype_, in_.get(), in_stride_, rows},
                                   .in_columns = {0, inputs_},
                                   .out = {dtype_, out.get(), out_stride_, rows},
                                   .out_columns = {0, outputs_}};
    EXPECT_EQ(phase == kDecode ? gemm_.Enqueue(product, {}) : gemm_.EnqueuePrefill(product, {}),
              absl::OkStatus());
    EXPECT_EQ(cudaMemcpy(bytes.data(), out.get(), bytes.size(), cudaMemcpyDefault), cudaSuccess);

    std::vector<double> got = Widen(dtype_, bytes);
    std::erase_if(got, [](double y) { return std::isnan(y); });
    EXPECT_EQ(std::ssize(got), int64_t{rows} * outputs_);
    got.resize(int64_t{rows} * outputs_);
    std::vector<double> expected(got.size());
    for (size_t i = 0; i < got.size(); ++i) expected[i] = expected_[i % expected_.size()];
    const double limit = dtype_ == DType::kFp32 ? 1e-5 : dtype_ == DType::kFp16 ? 6e-4 : 4e-3;
    EXPECT_EQ(FindMismatch(got, expected, rows, limit), std::nullopt) << rows << " rows";
    got.resize(int64_t{kept} * outputs_);
    return got;
  }

 private:
  const DType dtype_;
  const int outputs_;
  const int inputs_;
  const int64_t in_stride_;
  const int64_t out_stride_;
  cuda::QuantizedWeights owner_;
  const cuda::DeviceMatrix matrix_;
  const cuda::QuantizedGemm gemm_;
  cuda::DeviceArray<std::byte> in_;
  std::vector<double> expected_;
};

class QuantizedProductTest : public testing::Test {
 protected:
  void SetUp() override { NeedGpu(); }

  static cuda::Gpu TheGpu() {
    cudaDeviceProp properties;
    EXPECT_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
    return cuda::GpuOf(properties);
  }

  // Checks the kernels of this GPU, and then those of sm_80, which lacks the decode GEMM.
  static void CheckMatrix(const RandomMatrix& weights, std::initializer_list<DType> dtypes) {
    const cuda::Gpu gpu = TheGpu();
    for (const int capability : {gpu.compute_capability, 80}) {
      cuda::Gemm gemm({capability, gpu.multiprocessors}, /*same_bits=*/true);
      ASSERT_EQ(gemm.Allocate(), absl::OkStatus());
      for (const DType dtype : dtypes) {
        SCOPED_TRACE(absl::StrCat(NameOf(dtype), " on sm_", capability));
        const QuantizedProduct product(weights, dtype, gemm);
        const std::vector<double> alone = product.Check(1, kDecode);
        for (const int rows : {9, 40, QuantizedProduct::kRows}) {
          EXPECT_TRUE(product.Check(rows, kDecode) == alone) << rows << " rows";
        }
        EXPECT_TRUE(product.Check(1, kPrefill) == product.Check(40, kPrefill));
      }
    }
  }
};

TEST_F(QuantizedProductTest, EveryFormatMatchesFloat64WithTheSameBitsInAnyBatch) {
  for (const WeightFormat& format : kQuantizedFormats) {
    SCOPED_TRACE(format.name);
    RandomMatrix weights(328, 0);
    weights.Add(format, 101, 77);
    weights.AddZeros(3);
    weights.Add(format, 99);
    CheckMatrix(weights, {DType::kBf16, DType::kFp16, DType::kFp32});
  }
}

TEST_F(QuantizedProductTest, HoppersDecodeReadsTheUsualFormatsWithoutWidening) {
  if (!cuda::HasDecodeProduct(DType::kBf16, TheGpu())) GTEST_SKIP() << "needs Hopper";
  cuda::Gemm gemm(TheGpu(), /*same_bits=*/true);
  const WeightFormat asymmetric = {"", Encoding::kInt4, DType::kBf16, 1, 32, true};
  for (const WeightFormat& format : {kFp8BlockWeights, kInt4GroupWeights, asymmetric}) {
    RandomMatrix weights(1000, 0);
    weights.Add(format, 72, 77);
    weights.Add(kBf16Weights, 8);
    weights.Add(format, 21);
    const QuantizedProduct product(weights, DType::kBf16, gemm, /*may_widen=*/false);
    for (const int rows : {1, 9, QuantizedProduct::kRows}) product.Check(rows, kDecode);
  }
}

// Here each warpgroup has outputs of its own. With a smaller matrix they share a tile by sliced-K.
TEST_F(QuantizedProductTest, ATileOfTwoWarpgroupsDecodesWithoutWidening) {
  if (!cuda::HasDecodeProduct(DType::kBf16, TheGpu())) GTEST_SKIP() << "needs Hopper";
  cuda::Gemm gemm(TheGpu(), /*same_bits=*/true);
  for (const WeightFormat& format : {kFp8BlockWeights, kInt4GroupWeights}) {
    RandomMatrix weights(512, 0);
    weights.Add(format, 4400);
    const QuantizedProduct product(weights, DType::kBf16, gemm, /*may_widen=*/false);
    EXPECT_TRUE(product.Check(9, kDecode) == product.Check(QuantizedProduct::kRows, kDecode));
  }
}

// With many inputs, the ring of pipeline stages wraps round. With many outputs, a tile has three
// warpgroups, or PlanDequantization merges two tiles.
TEST_F(QuantizedProductTest, MatricesWithManyInputsOrOutputsMatchFloat64) {
  for (const auto& [format, outputs, inputs] : {std::tuple{kFp8BlockWeights, 24, 36'000},
                                                {kInt4GroupWeights, 24, 36'000},
                                                {kFp8BlockWeights, 26'001, 136},
                                                {kInt4GroupWeights, 10'300, 136},
                                                {kInt4GroupWeights, 50, 333}}) {
    SCOPED_TRACE(absl::StrCat(format.name, " ", outputs, " x ", inputs));
    RandomMatrix weights(inputs, 0);
    weights.Add(format, outputs);
    CheckMatrix(weights, {DType::kBf16});
  }
}

// The long prefill widens the weights. The short ones cannot, and have tiles of several sizes.
TEST_F(QuantizedProductTest, AShortPrefillReadsTheCodesWithTheBitsOfALongOne) {
  if (!cuda::HasDecodeProduct(DType::kBf16, TheGpu())) GTEST_SKIP() << "needs Hopper";
  constexpr int kRows = QuantizedProduct::kRows;
  const WeightFormat asymmetric = {"", Encoding::kInt4, DType::kFp32, 1, 32, true};
  cuda::Gemm gemm({90, 8}, /*same_bits=*/true);
  for (const WeightFormat& format : {kFp8BlockWeights, kInt4GroupWeights, asymmetric}) {
    RandomMatrix weights(1000, 0);
    weights.Add(format, 200);
    weights.Add(kBf16Weights, 72);
    weights.Add(format, 104);
    for (const DType dtype : {DType::kBf16, DType::kFp16}) {
      SCOPED_TRACE(absl::StrCat(format.name, " in ", NameOf(dtype)));
      const std::vector<double> widened =
          QuantizedProduct(weights, dtype, gemm)
              .Check(QuantizedProduct::kLongPrefill, kPrefill, kRows);
      const QuantizedProduct product(weights, dtype, gemm, /*may_widen=*/false);
      for (const int rows : {1, 20, kRows, 3 * kRows}) {
        const std::vector<double> got = product.Check(rows, kPrefill, std::min(rows, kRows));
        EXPECT_TRUE(std::equal(got.begin(), got.end(), widened.begin())) << rows << " rows";
      }
    }
  }
}

TEST_F(QuantizedProductTest, RowsOfOtherFormatsKeepTheirValues) {
  RandomMatrix weights(256, 0);
  weights.Add(kFp8BlockWeights, 130);
  weights.Add(kBf16Weights, 5);
  weights.Add(kInt4GroupWeights, 20);
  weights.Add(kFp8BlockWeights, 64);
  weights.Add(kBf16Weights, 3);
  CheckMatrix(weights, {DType::kBf16, DType::kFp32});
}

TEST_F(QuantizedProductTest, WholeModelsMatchTheCpuAndHaveTheSameBitsInAnyBatch) {
  for (const auto& [name, quantization] : UsualQuantizations()) {
    SCOPED_TRACE(name);
    const Subject subject({{.model_type = "qwen3_5_text",
                            .dtype = DType::kBf16,
                            .hidden_size = 640,
                            .key_dim = 128,
                            .value_dim = 128,
                            .mlp_size = 1400,
                            .quantization = quantization}});
    ProgramRig cpu(Device::kCpu, subject.program(), {});
    ProgramRig gpu(Device::kCuda, subject.program(), {.slots = 70, .batch_tokens = 1024});
    for (const auto& [phase, tokens] : {std::pair{kDecode, 5}, {kPrefill, 70}}) {
      const Step step = {kZeros, 0, phase, subject.Tokens(tokens, 0), Readout::kLastLogits};
      const Bytes alone = gpu.Advance({step})[0];
      EXPECT_TRUE(subject.IsClose(alone, cpu.Advance({step})[0], step.readout));
      for (const int sessions : {10, 25, 70}) {
        std::vector<Step> steps;
        for (int slot = 1; slot < sessions; ++slot) {
          steps.push_back(
              {kZeros, slot, kDecode, subject.Tokens(1 + slot % 3, slot), Readout::kLastLogits});
        }
        steps.push_back(step);
        EXPECT_TRUE(gpu.Advance(steps).back() == alone) << sessions << " sessions";
      }
    }

    // Only the whole prompt is long enough for its products to widen their weights.
    const Bytes prompt = subject.Tokens(896, 1);
    Bytes sliced;
    for (int first = 0; first < 896; first += 128) {
      Extend(sliced, gpu.Advance({{first == 0 ? kZeros : 0, 0, kPrefill,
                                   subject.Slice(prompt, first, 128)}})[0]);
    }
    EXPECT_TRUE(sliced == gpu.Advance({{kZeros, 0, kPrefill, prompt}})[0]);
  }
}

// Every token chooses both experts, since in 16 bits a close choice can go either way on two
// devices.
TEST_F(QuantizedProductTest, AMixtureOfExpertsMatchesTheCpu) {
  const Subject subject({{.model_type = "qwen3_5_moe_text",
                          .dtype = DType::kBf16,
                          .hidden_size = 320,
                          .mlp_size = 128,
                          .experts = 2,
                          .quantization = UsualQuantizations().at("fp8")}});
  ProgramRig cpu(Device::kCpu, subject.program(), {});
  ProgramRig gpu(Device::kCuda, subject.program(), {});
  for (const auto& [phase, tokens] : {std::pair{kDecode, 1}, {kDecode, 3}, {kPrefill, 40}}) {
    const Step step = {kZeros, 0, phase, subject.Tokens(tokens, 0)};
    EXPECT_TRUE(subject.IsClose(gpu.Advance({step})[0], cpu.Advance({step})[0], step.readout));
  }
}

// A lone token, a few and many each have their own kernels for routing and for the norm before it.
TEST_F(QuantizedProductTest, AMixtureHasTheSameBitsInAnyBatch) {
  const Subject subject({{.model_type = "qwen3_5_moe_text",
                          .dtype = DType::kBf16,
                          .hidden_size = 2176,
                          .mlp_size = 128,
                          .experts = 6,
                          .quantization = UsualQuantizations().at("fp8")}});
  ProgramRig gpu(Device::kCuda, subject.program(), {.slots = 70});
  const Step step = {kZeros, 0, kDecode, subject.Tokens(1, 0)};
  const Step prefill = {kZeros, 1, kPrefill, subject.Tokens(4, 1)};
  const Bytes alone = gpu.Advance({step})[0];
  const Bytes prefill_alone = gpu.Advance({prefill})[0];
  for (const int sessions : {3, 12, 70}) {
    SCOPED_TRACE(absl::StrCat(sessions, " sessions"));
    std::vector<Step> steps = {prefill};
    for (int slot = 2; slot < sessions; ++slot) {
      steps.push_back({kZeros, slot, kDecode, subject.Tokens(1, slot)});
    }
    steps.push_back(step);
    const std::vector<Bytes> outputs = gpu.Advance(steps);
    EXPECT_TRUE(outputs.front() == prefill_alone);
    EXPECT_TRUE(outputs.back() == alone);
  }
}

}  // namespace
}  // namespace rondo::test
