// The GPU's matrix products against float64, at sizes that the small networks do not reach.
#ifdef RONDO_WITH_CUDA

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numeric>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kernels/round_up.h"
#include "server/backend/cuda/gemm.h"
#include "tests/support/program_rig.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

Bytes RandomElements(DType dtype, int64_t count) {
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

void CheckProduct(cuda::Gemm& gemm, const ProductCase& c, int rows) {
  constexpr float kScale = 0.3F;
  constexpr int kMargin = 16;  // Columns around the operands, which hold NaN.
  const int64_t in_stride = c.inputs + 2 * kMargin;
  const int64_t out_stride = RoundUp(c.outputs, kColumnAlignment) + 2 * kMargin;
  const Bytes weight = RandomElements(c.dtype, int64_t{c.outputs} * c.inputs);
  const Bytes bias = RandomElements(c.out_dtype, c.outputs);
  const Bytes values = RandomElements(c.dtype, int64_t{rows} * c.inputs);
  Bytes in((rows + 1) * in_stride * SizeOf(c.dtype), std::byte{0xff});
  Bytes out((rows + 1) * out_stride * SizeOf(c.out_dtype), std::byte{0xff});
  const int64_t row_bytes = c.inputs * SizeOf(c.dtype);
  for (int row = 0; row < rows; ++row) {
    std::copy_n(&values[row * row_bytes], row_bytes,
                &in[(row * in_stride + kMargin) * SizeOf(c.dtype)]);
  }

  const auto upload = [](const Bytes& bytes) {
    return cuda::Upload(std::span(bytes), "a test").value();
  };
  const cuda::DeviceArray<std::byte> arrays[] = {upload(weight), upload(bias), upload(in),
                                                 upload(out)};
  ASSERT_EQ(gemm.Enqueue({.weight = arrays[0].get(),
                          .bias = c.bias ? arrays[1].get() : nullptr,
                          .in = {c.dtype, arrays[2].get(), in_stride, rows},
                          .in_columns = {kMargin, c.inputs},
                          .out = {c.out_dtype, arrays[3].get(), out_stride, rows},
                          .out_columns = {kMargin, c.outputs},
                          .scale = kScale},
                         {.stream = nullptr}),
            absl::OkStatus());
  ASSERT_EQ(cudaMemcpy(out.data(), arrays[3].get(), out.size(), cudaMemcpyDeviceToHost),
            cudaSuccess);

  const std::vector<double> w = Widen(c.dtype, weight);
  const std::vector<double> x = Widen(c.dtype, values);
  const std::vector<double> b = Widen(c.out_dtype, bias);
  const std::vector<double> written = Widen(c.out_dtype, out);
  std::vector<double> got;
  std::vector<double> expected;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t output = 0; output < c.outputs; ++output) {
      const auto weights = w.begin() + output * c.inputs;
      const double sum =
          std::inner_product(weights, weights + c.inputs, x.begin() + row * c.inputs, 0.0);
      expected.push_back(kScale * sum + (c.bias ? b[output] : 0));
      got.push_back(written[row * out_stride + kMargin + output]);
    }
  }
  EXPECT_EQ(FindMismatch(got, expected, rows, c.out_dtype == DType::kFp32 ? 1e-5 : 3e-3),
            std::nullopt);
  EXPECT_EQ(std::ranges::count_if(written, [](double y) { return !std::isnan(y); }),
            std::ssize(got));
}

// The inputs are summed in 1 to 8 spans, rings of stages wrap round, and tiles are left part full.
void CheckProducts(std::initializer_list<int> row_counts) {
  using enum DType;
  cudaDeviceProp properties;
  ASSERT_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
  cuda::Gemm gemm(cuda::GpuOf(properties), false);
  ASSERT_EQ(gemm.Allocate(), absl::OkStatus());
  for (const ProductCase& c : std::vector<ProductCase>{{5, 8, kBf16, kBf16, true},
                                                       {70, 14'008, kFp16, kFp16, true},
                                                       {1500, 584, kBf16, kBf16, false},
                                                       {2563, 200, kFp16, kFp32, false},
                                                       {8200, 136, kBf16, kBf16, true},
                                                       {26'001, 456, kBf16, kFp32, false}}) {
    for (const int rows : row_counts) {
      SCOPED_TRACE(absl::StrCat(c.outputs, " x ", c.inputs, ", ", rows, " rows"));
      CheckProduct(gemm, c, rows);
    }
  }
}

class ProductTest : public testing::Test {
 protected:
  void SetUp() override { NeedGpu(); }
};

TEST_F(ProductTest, FewRowsMatchFloat64AndWriteNothingElse) { CheckProducts({1, 8, 9, 32}); }

TEST_F(ProductTest, MoreRowsMatchFloat64AndWriteNothingElse) { CheckProducts({33}); }

}  // namespace
}  // namespace rondo::test

#endif
