// The CUDA attention kernels against the float64 reference, and against themselves. The rig fills
// the pool with NaN, so every test also shows that no stale row or page reaches a result.
#include <algorithm>
#include <cmath>
#include <optional>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_format.h"
#include "gtest/gtest.h"
#include "tests/kernels/attention_rig.h"
#include "tests/support/test_main.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using enum DType;
using Outputs = std::vector<double>;
using AttentionRun = AttentionRig::Run;

// Dtype, query heads, key heads, channels, and then the options.
constexpr AttentionShape kAttentionShapes[] = {
    {kBf16, 8, 2, 256, /*window=*/0, /*rotary_dim=*/64, /*norms=*/true, /*gate=*/true},
    {kBf16, 8, 2, 64, 0, 0, false, false},
    {kBf16, 5, 1, 128, 0, 128, true, false},
    {kBf16, 9, 3, 64, 100, 64, false, true},
    {kBf16, 32, 1, 128, 0, 0, false, false},
    {kBf16, 2, 2, 256, 129, 256, false, false},
    {kBf16, 20, 1, 32, 0, 10, true, true},
    {kBf16, 6, 1, 80, 0, 20, true, true},
    {kBf16, 4, 2, 192, 64, 96, true, false},
    {kFp16, 6, 1, 256, 0, 64, true, true},
    {kFp16, 16, 1, 128, 70, 32, false, true},
    {kFp16, 3, 3, 64, 0, 64, true, false},
    {kFp16, 4, 2, 64, 1, 0, false, false},
    {kFp16, 3, 1, 48, 0, 48, false, false},
    {kFp32, 4, 1, 256, 0, 64, true, true},
    {kFp32, 9, 3, 64, 0, 64, false, false},
    {kFp32, 2, 2, 32, 5, 6, true, true},
    {kFp32, 5, 1, 144, 100, 0, true, false},
};

AttentionRun Prefill(int session, int position, int tokens) {
  return {session, position, tokens, Phase::kPrefill};
}

AttentionRun Decode(int session, int position, int tokens = 1) {
  return {session, position, tokens, Phase::kDecode};
}

void Extend(Outputs& outputs, const Outputs& more) {
  outputs.insert(outputs.end(), more.begin(), more.end());
}

// A shape, and whether to take the portable kernels even on Hopper.
class CudaAttentionTest : public testing::TestWithParam<std::tuple<AttentionShape, bool>> {
 protected:
  void SetUp() override { NeedGpu(); }

  const AttentionShape& shape() const { return std::get<0>(GetParam()); }

  void MakeRig(AttentionRig::Options options) {
    options.shape = shape();
    options.portable = std::get<1>(GetParam());
    rig_.emplace(AttentionRig::Make(options).value());
  }

  Outputs Attend(const std::vector<AttentionRun>& runs) { return rig_->Attend(runs).value(); }

  // Runs each in a batch of its own.
  Outputs AttendApart(const std::vector<AttentionRun>& runs) {
    Outputs outputs;
    for (const AttentionRun& run : runs) Extend(outputs, Attend({run}));
    return outputs;
  }

  Outputs RowsOf(const Outputs& outputs, int64_t first, int64_t count) const {
    const int64_t width = int64_t{shape().query_heads} * shape().head_dim;
    return {outputs.begin() + first * width, outputs.begin() + (first + count) * width};
  }

  // Judges each head of each token.
  std::optional<std::string> Mismatch(const Outputs& got, int position, int tokens) const {
    return FindMismatch(got, rig_->Expected(0, position, tokens),
                        int64_t{tokens} * shape().query_heads, AttentionTolerance(shape().dtype));
  }

  std::optional<AttentionRig> rig_;
};

TEST_P(CudaAttentionTest, MatchesTheReference) {
  MakeRig({.context = 320, .rows = 256});
  const Outputs got =
      AttendApart({Decode(0, 0), Decode(0, 1, 2), Prefill(0, 3, 34), Prefill(0, 37, 215),
                   Decode(0, 252, 8), Decode(0, 260), Prefill(0, 261, 59)});
  EXPECT_EQ(Mismatch(got, 0, 320), std::nullopt);
}

// Without a window, each split of a decode takes several steps of keys. The pages lie past 4 GiB.
TEST_P(CudaAttentionTest, ALongContextMatchesTheReference) {
  const int context = shape().dtype == kFp32 ? 3000 : 36'000;
  MakeRig({.context = context + 12,
           .rows = context,
           .first_page_offset = (int64_t{5} << 30) + kSlotAlignment});
  ASSERT_EQ(rig_->Load({{Prefill(0, 0, context)}}), absl::OkStatus());
  ASSERT_EQ(rig_->Launch(1, nullptr), absl::OkStatus());
  Outputs got = rig_->Outputs(context - 2, 2).value();
  Extend(got, AttendApart({Decode(0, context, 3), Prefill(0, context + 3, 2)}));
  EXPECT_EQ(Mismatch(got, context - 2, 7), std::nullopt);
}

TEST_P(CudaAttentionTest, SlicesAndStaleRowsChangeNoBit) {
  constexpr int kTokens = 2500;  // Enough for the tallest tiles.
  MakeRig({.context = kTokens, .rows = kTokens});
  ASSERT_EQ(rig_->FillPool(0), absl::OkStatus());
  const Outputs whole = Attend({Prefill(0, 0, kTokens)});

  std::mt19937 random(1);
  std::vector<AttentionRun> slices;
  for (int position = 0; position < kTokens; position += slices.back().tokens) {
    const int tokens = 1 + static_cast<int>(random() % (4 << slices.size() % 9));
    slices.push_back(Prefill(0, position, std::min(tokens, kTokens - position)));
  }
  ASSERT_EQ(rig_->FillPool(0xff), absl::OkStatus());
  EXPECT_TRUE(AttendApart(slices) == whole);
}

TEST_P(CudaAttentionTest, ADraftHasTheBitsOfLoneSteps) {
  constexpr int kStart = 1021;  // One tile's tokens cross the end of a page, a step and a split.
  MakeRig({.context = 1100, .rows = kStart});
  Attend({Prefill(0, 0, kStart)});
  const Outputs draft = Attend({Decode(0, kStart, kMaxDecodeTokens)});

  ASSERT_EQ(rig_->FillPool(0xff), absl::OkStatus());  // So the steps find none of the draft's keys.
  Attend({Prefill(0, 0, kStart)});
  std::vector<AttentionRun> steps(kMaxDecodeTokens);
  for (int i = 0; i < kMaxDecodeTokens; ++i) steps[i] = Decode(0, kStart + i);
  EXPECT_TRUE(AttendApart(steps) == draft);
}

// Otherwise a wrong guess that overflows would spoil the tokens that are kept.
TEST_P(CudaAttentionTest, AValueOfNanReachesItsOwnTokenAndNoEarlierOne) {
  constexpr int kTokens = 4;
  MakeRig({.context = 64, .rows = kTokens});
  for (const AttentionRun& run : {Decode(0, 0, kTokens), Prefill(0, 0, kTokens)}) {
    const Outputs clean = Attend({run});
    ASSERT_EQ(rig_->Load({&run, 1}), absl::OkStatus());
    ASSERT_EQ(rig_->SpoilValue(kTokens - 1), absl::OkStatus());
    ASSERT_EQ(rig_->Launch(1, nullptr), absl::OkStatus());
    const Outputs spoiled = rig_->Outputs(0, kTokens).value();
    EXPECT_TRUE(RowsOf(spoiled, 0, kTokens - 1) == RowsOf(clean, 0, kTokens - 1));
    EXPECT_TRUE(std::isnan(RowsOf(spoiled, kTokens - 1, 1).front()));
  }
}

// The batch has more decodes than the workspace holds, and more prefills than one launch does.
TEST_P(CudaAttentionTest, OtherRunsInTheBatchChangeNoBit) {
  constexpr int kDecodes = 30;
  constexpr int kSessions = 100;
  MakeRig({.sessions = kSessions, .context = 1300, .rows = 3000, .workspace_rows = 50});
  std::mt19937 random(1);
  std::vector<AttentionRun> runs;
  for (int session = 0; session < kSessions; ++session) {
    const int position = 1 + static_cast<int>(random() % 1200);
    ASSERT_EQ(rig_->Load({{Prefill(session, 0, position)}}), absl::OkStatus());
    ASSERT_EQ(rig_->Launch(1, nullptr), absl::OkStatus());
    runs.push_back(session < kDecodes ? Decode(session, position, 1 + session % kMaxDecodeTokens)
                                      : Prefill(session, position, 1 + session % 40));
  }
  const Outputs together = Attend(runs);
  EXPECT_TRUE(AttendApart(runs) == together);
}

TEST_P(CudaAttentionTest, AGraphServesOtherPositionsAndLeavesPaddingAlone) {
  constexpr int kRows = 8;
  MakeRig({.sessions = 2, .context = 710, .rows = 800});
  Attend({Prefill(0, 0, 700), Prefill(1, 0, 63)});
  const cuda::Stream stream = cuda::MakeStream(cuda::Priority::kHigh).value();
  ASSERT_EQ(rig_->Load({}, kRows), absl::OkStatus());
  const cuda::Graph graph =
      cuda::Capture(stream.get(), [&](cudaStream_t s) { return rig_->Launch(1, s); }).value();

  const std::vector<AttentionRun> runs = {Decode(0, 700), Decode(1, 63, 2)};
  ASSERT_EQ(rig_->Load(runs, kRows), absl::OkStatus());
  ASSERT_EQ(cudaGraphLaunch(graph.get(), stream.get()), cudaSuccess);
  const Outputs replayed = rig_->Outputs(0, kRows).value();
  EXPECT_TRUE(RowsOf(replayed, 0, 3) == AttendApart(runs));
  EXPECT_TRUE(std::ranges::all_of(RowsOf(replayed, 3, kRows - 3),
                                  [](double value) { return std::isnan(value); }));
}

// One launch cannot take them all, and each block has more items than it lists at a time.
TEST_P(CudaAttentionTest, ManyDecodesMatchLoneSteps) {
  constexpr int kRows = 600;
  constexpr int kPosition = 4501;  // Rows 106 and 107 lie on the two sides of a bundle's end.
  MakeRig({.context = kPosition + kRows, .rows = kPosition + kRows});
  ASSERT_EQ(rig_->Load({{Prefill(0, 0, kPosition + kRows)}}), absl::OkStatus());
  ASSERT_EQ(rig_->Launch(1, nullptr), absl::OkStatus());
  // The pages already hold what these rows write, so the rows can stand for as many sessions.
  std::vector<AttentionRun> steps(kRows);
  for (int i = 0; i < kRows; ++i) steps[i] = Decode(0, kPosition + i);
  const Outputs together = Attend(steps);
  for (const int row : {0, 106, 107, 255, 256, 511, 512, kRows - 1}) {
    EXPECT_TRUE(Attend({steps[row]}) == RowsOf(together, row, 1)) << row;
  }
}

std::string NameOfAttentionCase(const testing::TestParamInfo<CudaAttentionTest::ParamType>& info) {
  const auto& [shape, portable] = info.param;
  return absl::StrFormat("%s_%dx%dx%d%s", NameOf(shape.dtype), shape.query_heads, shape.key_heads,
                         shape.head_dim, portable ? "_portable" : "");
}

// Only some shapes have kernels of their own on Hopper.
std::vector<CudaAttentionTest::ParamType> AttentionCases() {
  std::vector<CudaAttentionTest::ParamType> cases;
  for (const AttentionShape& shape : kAttentionShapes) {
    cases.emplace_back(shape, false);
    if (shape.dtype != kFp32 && shape.head_dim % 64 == 0) cases.emplace_back(shape, true);
  }
  return cases;
}

INSTANTIATE_TEST_SUITE_P(, CudaAttentionTest, testing::ValuesIn(AttentionCases()),
                         NameOfAttentionCase);

}  // namespace
}  // namespace rondo::test
