// The CPU's attention against the float64 reference, on pages whose unused rows hold NaN.
#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cpu/attention.h"
#include "kernels/reference/attention.h"
#include "server/model/rotary.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

struct CpuAttentionCase {
  std::string name;
  DType dtype;
  AttentionSpec spec;
  int rotated = 0;
  bool normalised = false;
  bool gated = false;
};

class CpuAttentionTest : public testing::TestWithParam<CpuAttentionCase> {
 protected:
  static constexpr int kTokens = 200;

  CpuAttentionTest() {
    const int queries = spec_.query_heads * spec_.head_dim;
    const int keys = spec_.key_heads * spec_.head_dim;
    stage_ = {.attention = {.spec = spec_, .rotary = PlainRotary(100, GetParam().rotated)},
              .query = 0,
              .key = queries,
              .value = queries + keys,
              .out = {2 * queries + 2 * keys, queries}};
    stage_.attention.rotary.scale = 1.25;
    if (GetParam().gated) stage_.gate = queries + 2 * keys;
    width_ = stage_.out.first + stage_.out.count;

    std::mt19937 random(1);
    std::uniform_real_distribution<float> uniform(-2, 2);
    for (int i = 0; GetParam().normalised && i < spec_.head_dim; ++i) {
      stage_.attention.query_norm.push_back(uniform(random));
      stage_.attention.key_norm.push_back(uniform(random));
      stage_.attention.epsilon = 0.1F;
    }
    inputs_.resize(SizeOf(dtype_) * kTokens * width_);
    for (int i = 0; i < kTokens * width_; ++i) {
      StoreElement(dtype_, uniform(random), inputs_.data(), i);
    }
  }

  // The outputs of all tokens, appended in pieces of these lengths in turn.
  std::vector<double> Append(const std::vector<int>& pieces) const {
    // The pages lie backwards, and the layer is not their first. All ones is NaN in every dtype.
    const int64_t layer_bytes = 2 * SizeOf(dtype_) * spec_.key_heads * kPageTokens * spec_.head_dim;
    std::vector<std::byte> pool(PagesFor(kTokens) * 2 * layer_bytes, std::byte{0xFF});
    std::vector<Page> pages;
    for (int64_t i = PagesFor(kTokens) - 1; i >= 0; --i) pages.push_back(Page{i * 2 * layer_bytes});

    std::vector<std::byte> bytes = inputs_;
    const cpu::Rows rows = {bytes.data(), dtype_, width_};
    std::vector<float> scratch;
    for (int position = 0, piece = 0; position < kTokens; ++piece) {
      const cpu::AttentionRun run = {
          .stage = stage_,
          .rows = {rows.At(position, 0), dtype_, width_},
          .num_tokens = std::min(pieces[piece % pieces.size()], kTokens - position),
          .position = position,
          .pages = pages,
          .cache = pool.data() + layer_bytes};
      for (int token = 0; token < run.num_tokens; ++token) cpu::StoreToken(run, token);
      for (int part = 0; part < cpu::NumParts(run); ++part) cpu::AttendPart(run, part, scratch);
      position += run.num_tokens;
    }
    return Widen(rows.Read(0, kTokens, stage_.out));
  }

  std::vector<double> Expected() const {
    const std::vector<double> inputs = Widen(dtype_, inputs_);
    const int keys = spec_.key_heads * spec_.head_dim;
    reference::KeyValueCache cache;
    std::vector<double> outputs;
    for (size_t first = 0; first < inputs.size(); first += width_) {
      const auto row = std::span(inputs).subspan(first);
      const std::vector<double> output = reference::Attend(
          stage_.attention, dtype_,
          {row.subspan(stage_.query, stage_.out.count), row.subspan(stage_.key, keys),
           row.subspan(stage_.value, keys),
           row.subspan(stage_.gate.value_or(0), stage_.gate ? stage_.out.count : 0)},
          cache);
      outputs.insert(outputs.end(), output.begin(), output.end());
    }
    return outputs;
  }

  const DType dtype_ = GetParam().dtype;
  const AttentionSpec spec_ = GetParam().spec;
  Attend stage_;
  int width_ = 0;
  std::vector<std::byte> inputs_;
};

TEST_P(CpuAttentionTest, MatchesTheReferenceWithTheSameBitsHoweverItIsSliced) {
  const std::vector<double> whole = Append({kTokens});
  const double limit = dtype_ == DType::kFp32 ? 2e-6 : dtype_ == DType::kFp16 ? 4e-4 : 3e-3;
  EXPECT_EQ(FindMismatch(whole, Expected(), kTokens, limit), std::nullopt);
  EXPECT_TRUE(Append({1}) == whole);
  EXPECT_TRUE(Append({7, 0, 64, 3, 17}) == whole);
}

TEST_P(CpuAttentionTest, ANanReachesExactlyTheTokensThatSeeIt) {
  constexpr int kBroken = 70;
  const std::vector<double> clean = Append({kTokens});
  const std::vector<std::byte> inputs = inputs_;
  for (const int column : {stage_.key, stage_.value}) {
    inputs_ = inputs;
    StoreElement(dtype_, std::numeric_limits<float>::quiet_NaN(), inputs_.data(),
                 kBroken * width_ + column);
    const std::vector<double> outputs = Append({kTokens});
    for (int token = 0; token < kTokens; ++token) {
      const int first = token * stage_.out.count;
      if (token >= kBroken && (spec_.window == 0 || token < kBroken + spec_.window)) {
        ASSERT_TRUE(std::isnan(outputs[first])) << "token " << token;
      } else {
        for (int i = first; i < first + stage_.out.count; ++i) {
          ASSERT_EQ(outputs[i], clean[i]) << "token " << token;
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Shapes, CpuAttentionTest,
    testing::Values(CpuAttentionCase{"Plain", DType::kFp32, {2, 2, 32, 0.2F}},
                    CpuAttentionCase{"Sharp", DType::kFp16, {6, 2, 48, 4}},
                    CpuAttentionCase{"Gated", DType::kBf16, {4, 1, 256, 0.06F}, 64, true, true},
                    CpuAttentionCase{"Window", DType::kFp32, {5, 1, 64, 0.1F, 70}, 64, true},
                    CpuAttentionCase{"WindowOfOne", DType::kBf16, {1, 1, 32, 0.2F, 1}, 32},
                    CpuAttentionCase{"ManyHeads", DType::kBf16, {72, 1, 32, 0.2F, 9}, 16}),
    [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace rondo::test
