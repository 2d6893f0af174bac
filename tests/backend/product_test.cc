// The GPU's matrix products against float64, at sizes that the small networks do not reach.
#ifdef RONDO_WITH_CUDA

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kernels/round_up.h"
#include "server/backend/cuda/gemm.h"
#include "tests/support/on_device.h"
#include "tests/support/program_rig.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

Bytes UniformElements(DType dtype, int64_t count) {
  std::mt19937 random(count);
  std::uniform_real_distribution<float> uniform(-1, 1);
  Bytes bytes(count * SizeOf(dtype));
  for (int64_t i = 0; i < count; ++i) StoreElement(dtype, uniform(random), bytes.data(), i);
  return bytes;
}

struct ProductCase {
  int outputs;
  int inputs;
  DType dtype;
  DType out_dtype;
  bool bias;
};

void CheckProduct(cuda::Gemm& gemm, const ProductCase& c, int rows, Phase phase) {
  constexpr float kScale = 0.3F;
  constexpr int kMargin = 16;  // Columns around the operands, which hold NaN.
  const int64_t in_stride = c.inputs + 2 * kMargin;
  const int64_t out_stride = RoundUp(c.outputs, kColumnAlignment) + 2 * kMargin;
  const Bytes weight = UniformElements(c.dtype, int64_t{c.outputs} * c.inputs);
  const Bytes bias = UniformElements(c.out_dtype, c.outputs);
  const Bytes values = UniformElements(c.dtype, int64_t{rows} * c.inputs);
  Bytes in((rows + 1) * in_stride * SizeOf(c.dtype), std::byte{0xff});
  const Bytes out((rows + 1) * out_stride * SizeOf(c.out_dtype), std::byte{0xff});
  const int64_t row_bytes = c.inputs * SizeOf(c.dtype);
  for (int row = 0; row < rows; ++row) {
    std::copy_n(&values[row * row_bytes], row_bytes,
                &in[(row * in_stride + kMargin) * SizeOf(c.dtype)]);
  }

  const OnDevice<std::byte> arrays[] = {OnDevice(weight), OnDevice(bias), OnDevice(in),
                                        OnDevice(out)};
  const cuda::Product product = {.weight = arrays[0].get(),
                                 .bias = c.bias ? arrays[1].get() : nullptr,
                                 .in = {c.dtype, arrays[2].get(), in_stride, rows},
                                 .in_columns = {kMargin, c.inputs},
                                 .out = {c.out_dtype, arrays[3].get(), out_stride, rows},
                                 .out_columns = {kMargin, c.outputs},
                                 .scale = kScale};
  const cuda::Queue queue = {.stream = nullptr};
  ASSERT_EQ(
      phase == Phase::kDecode ? gemm.Enqueue(product, queue) : gemm.EnqueuePrefill(product, queue),
      absl::OkStatus());

  const std::vector<double> w = Widen(c.dtype, weight);
  const std::vector<double> x = Widen(c.dtype, values);
  const std::vector<double> b = Widen(c.out_dtype, bias);
  const std::vector<double> written = Widen(c.out_dtype, arrays[3].Download());
  std::vector<double> got;
  std::vector<double> expected;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t output = 0; output < c.outputs; ++output) {
      const double* weights = &w[output * c.inputs];
      const double* inputs = &x[row * c.inputs];
      double sum = 0;
      for (int i = 0; i < c.inputs; ++i) sum += weights[i] * inputs[i];
      expected.push_back(kScale * sum + (c.bias ? b[output] : 0));
      got.push_back(written[row * out_stride + kMargin + output]);
    }
  }
  EXPECT_EQ(FindMismatch(got, expected, rows, c.out_dtype == DType::kFp32 ? 1e-5 : 3e-3),
            std::nullopt);
  EXPECT_EQ(std::ranges::count_if(written, [](double y) { return !std::isnan(y); }),
            std::ssize(got));
}

// The shapes split K in 1 to 4, wrap round the ring of pipeline stages, and leave partial tiles.
void CheckProducts(Phase phase, std::initializer_list<int> row_counts) {
  using enum DType;
  cuda::Gemm gemm(FirstGpu(), false);
  ASSERT_EQ(gemm.Allocate(), absl::OkStatus());
  for (const ProductCase& c : std::vector<ProductCase>{{5, 8, kBf16, kBf16, true},
                                                       {70, 14'008, kFp16, kFp16, true},
                                                       {1500, 584, kBf16, kBf16, false},
                                                       {2563, 200, kFp16, kFp32, false},
                                                       {8200, 136, kBf16, kBf16, true},
                                                       {26'001, 72, kBf16, kFp32, false}}) {
    for (const int rows : row_counts) {
      if (rows > 33 && c.outputs > 5000) continue;  // The reference would take long.
      SCOPED_TRACE(absl::StrCat(c.outputs, " x ", c.inputs, ", ", rows, " rows"));
      CheckProduct(gemm, c, rows, phase);
    }
  }
}

class ProductTest : public testing::Test {
 protected:
  void SetUp() override { NeedGpu(); }
};

TEST_F(ProductTest, DecodeMatchesFloat64AndWritesNothingElse) {
  CheckProducts(Phase::kDecode, {1, 8, 9, 33, 131});
}

// A batch's size decides which of the two kernels runs an activation, so they must agree on every
// 16-bit value. Here the weights are zeros, and the bias has each value once.
TEST_F(ProductTest, AFusedActivationHasTheBitsOfItsOwnKernel) {
  constexpr Columns kOut = {kColumnAlignment, 1 << 16};
  constexpr int kWidth = kOut.first + kOut.count;
  const cuda::Gpu gpu = FirstGpu();
  if (!cuda::HasDecodeProduct(DType::kBf16, gpu)) GTEST_SKIP() << "only Hopper fuses";
  std::vector<uint16_t> every_value(kOut.count);
  std::iota(every_value.begin(), every_value.end(), 0);
  const OnDevice bias(every_value);
  const OnDevice weight(std::vector<uint16_t>(int64_t{kOut.first} * kOut.count));

  const auto run = [&](DType dtype, const rondo::Pointwise& stage, bool fused) {
    const OnDevice row((std::vector<uint16_t>(kWidth)));
    const cuda::Rows rows = {dtype, row.get<std::byte>(), kWidth, 1};
    cuda::ProductFusion fusion = {.may_activate = fused};
    if (fused) fusion.activations.front() = stage;
    EXPECT_EQ(
        cuda::LaunchDecodeProduct(
            {weight.get<std::byte>(), bias.get<std::byte>(), rows, {0, kOut.first}, rows, kOut},
            fusion, gpu, {}),
        cudaSuccess);
    EXPECT_EQ(fused ? cudaSuccess : cuda::LaunchTransform(rows, nullptr, stage, nullptr, {}),
              cudaSuccess);
    return row.Download();
  };
  using enum rondo::Pointwise::Function;
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    for (const auto function : {kSigmoid, kTanh, kGelu}) {
      EXPECT_TRUE(run(dtype, {kOut, function}, true) == run(dtype, {kOut, function}, false))
          << NameOf(dtype) << ", function " << static_cast<int>(function);
    }
  }
}

// Segments of every kind, which fill `rows`. Segment i has the slots 2 i and 2 i + 1.
std::vector<Segment> RandomSegments(int rows, int64_t slot_bytes, std::mt19937& random) {
  const auto one_in = [&](unsigned count) { return random() % count == 0; };
  std::vector<Segment> segments;
  for (int row = 0; row < rows; row += segments.back().num_tokens) {
    const Slot own{2 * std::ssize(segments) * slot_bytes};
    const Slot spare{static_cast<int64_t>(own) + slot_bytes};
    const int tokens = one_in(8) ? 1 + static_cast<int>(random() % kMaxDecodeTokens) : 1;
    const auto persist = static_cast<Persist>(random() % 3);
    const bool in_place = persist == Persist::kEntries;
    const int most_entries = kJournalSteps - (in_place ? tokens : 0);
    segments.push_back({.read_slot = !in_place && one_in(8) ? kNoSlot : own,
                        .write_slot = !in_place && one_in(8) ? spare : own,
                        .first_token = row,
                        .num_tokens = std::min(tokens, rows - row),
                        .journal_length = static_cast<int16_t>(random() % (most_entries + 1)),
                        .persist = persist});
  }
  return segments;
}

// A batch's size also decides which kernel runs a convolution. The narrow product splits K, and the
// wide one gives each thread many segments.
TEST_F(ProductTest, AFusedConvolutionHasTheBitsOfItsOwnKernel) {
  constexpr int kInputs = 256;
  constexpr int kChannels = 168;
  const cuda::Gpu gpu = FirstGpu();
  if (!cuda::HasDecodeProduct(DType::kBf16, gpu)) GTEST_SKIP() << "only Hopper fuses";
  const OnDevice filters(
      UniformElements(DType::kFp32, int64_t{cuda::ProductFusion::kMaxTaps} * kChannels));
  const OnDevice bias(UniformElements(DType::kFp32, kChannels));

  std::mt19937 random(1);
  for (const Columns out : {Columns{kInputs, 200}, Columns{kInputs, 12'000}}) {
    const OnDevice weight(UniformElements(DType::kBf16, int64_t{out.count} * kInputs));
    const int64_t stride = out.first + out.count + kChannels;
    for (const auto& [rows, length] :
         {std::pair{1, 3}, {8, 1}, {31, 2}, {64, 3}, {127, 2}, {128, 3}}) {
      const int64_t slot_floats = int64_t{length + kJournalSteps} * kChannels;
      const std::vector segments = RandomSegments(rows, slot_floats * SizeOf(DType::kFp32), random);
      const OnDevice on_device(segments);
      const Bytes rows_before = UniformElements(DType::kBf16, rows * stride);
      const Bytes pool_before =
          UniformElements(DType::kFp32, 2 * std::ssize(segments) * slot_floats);
      const auto run = [&](bool fused) {
        const OnDevice activations(rows_before);
        const OnDevice pool(pool_before);
        const cuda::Rows all = {DType::kBf16, activations.get(), stride, rows};
        const cuda::ConvolveArguments convolve = {
            .windows = {all,
                        {out.first + kColumnAlignment, kChannels},
                        length,
                        pool.get<float>(),
                        on_device.get(),
                        static_cast<int>(segments.size()),
                        kMaxDecodeTokens},
            .out = out.first + out.count,
            .weight = filters.get<float>(),
            .bias = bias.get<float>(),
            .activation = Activation::kSilu};
        const cuda::ProductFusion fusion = {
            .epilogue = fused ? cuda::Epilogue::kConvolve : cuda::Epilogue::kStore,
            .convolve = convolve};
        EXPECT_EQ(cuda::LaunchDecodeProduct({weight.get(), nullptr, all, {0, kInputs}, all, out},
                                            fusion, gpu, {}),
                  cudaSuccess);
        EXPECT_EQ(fused ? cudaSuccess : cuda::LaunchConvolve(convolve, {}, {}), cudaSuccess);
        return std::pair(activations.Download(), pool.Download());
      };
      const auto separate = run(false);
      EXPECT_TRUE(separate.second != pool_before);
      EXPECT_TRUE(run(true) == separate) << out.count << " outputs, " << rows << " rows";
    }
  }
}

TEST_F(ProductTest, PrefillMatchesFloat64AndWritesNothingElse) {
  CheckProducts(Phase::kPrefill, {33});
}

}  // namespace
}  // namespace rondo::test

#endif
