// Prefills that are long enough for the GPU to prepare their chunks ahead, or to split them in
// time.
#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/kernels/repeated_keys.h"
#include "tests/support/rig.h"
#include "tests/support/specs.h"

namespace rondo::test {
namespace {

class CudaChunkScanTest : public GpuTest {
 protected:
  static void ExpectSameBitsBesideAShortRun(const OperatorSpec& spec, int count) {
    Rig rig(Device::kCuda, RandomOperator(spec, 1), {.slots = 3, .batch_tokens = 8000});
    const Tokens tokens(spec, count, 2);
    const auto alone = rig.Advance(Phase::kPrefill, {{Rig::kZeros, 0, tokens}});
    const auto batch = rig.Advance(
        Phase::kPrefill, {{Rig::kZeros, 1, tokens}, {Rig::kZeros, 2, tokens.Slice(5, 70)}});
    EXPECT_TRUE(alone[0] == batch[0]);
    EXPECT_TRUE(rig.Export(0) == rig.Export(1));
  }
};

// In the next three tests, the run is not split in time and has too few heads to fill the GPU. So
// its chunks are prepared ahead (LaunchPreparingAhead), in several ranges since the workspace
// cannot hold them all. In the larger batch they are not prepared ahead.
TEST_F(CudaChunkScanTest, PreparingKdaAheadChangesNoBits) {
  const OperatorSpec spec = TunedSpec(Family::kKda, DType::kFp16, 2, 16);
  Rig rig(Device::kCuda, RandomOperator(spec, 1), {.slots = 6, .batch_tokens = 4000});
  const Tokens tokens(spec, 2400, 2);
  const Tokens few = tokens.Slice(5, 70);
  const auto pair = rig.Advance(Phase::kPrefill, {{Rig::kZeros, 0, few}, {Rig::kZeros, 1, tokens}});
  const auto batch = rig.Advance(Phase::kPrefill, {{Rig::kZeros, 2, few},
                                                   {Rig::kZeros, 3, tokens},
                                                   {Rig::kZeros, 4, few},
                                                   {Rig::kZeros, 5, few}});
  EXPECT_TRUE(rig.MatchesReference({}, tokens, pair[1], 1, rig.ToleranceOf(Phase::kPrefill)));
  for (const int run : {0, 1}) {
    EXPECT_TRUE(pair[run] == batch[run]);
    EXPECT_TRUE(rig.Export(run) == rig.Export(2 + run));
  }
}

TEST_F(CudaChunkScanTest, PreparingGdnAheadChangesNoBits) {
  ExpectSameBitsBesideAShortRun(TunedSpec(Family::kGdn, DType::kFp16, 2, 32), 7500);
}

TEST_F(CudaChunkScanTest, PreparingRwkv7AheadChangesNoBits) {
  ExpectSameBitsBesideAShortRun(TunedSpec(Family::kRwkv7, DType::kFp16, 2, 32), 3000);
}

// With 132 multiprocessors, the batch's 320 heads run as 132 pairs, and then as 56 single heads in
// a second launch. The two launches divide the last run between them.
TEST_F(CudaChunkScanTest, PairsOfSsdHeadsHaveTheBitsOfSingleOnes) {
  const OperatorSpec spec = TunedSpec(Family::kSsd, DType::kBf16, 1, 80);
  Rig rig(Device::kCuda, RandomOperator(spec, 1), {.slots = 5, .batch_tokens = 1400});
  const Tokens tokens(spec, 330, 2);
  const std::vector<int> lengths = {330, 320, 100, 70};
  std::vector<Rig::Run> batch;
  batch.reserve(lengths.size());
  for (int run = 0; run < 4; ++run)
    batch.push_back({Rig::kZeros, run, tokens.Slice(0, lengths[run])});
  const std::vector<Bytes> outputs = rig.Advance(Phase::kPrefill, batch);
  EXPECT_TRUE(
      rig.MatchesReference({}, batch[3].tokens, outputs[3], 3, rig.ToleranceOf(Phase::kPrefill)));
  for (int run = 0; run < 4; ++run) {
    EXPECT_TRUE(rig.Prefill(Rig::kZeros, 4, batch[run].tokens) == outputs[run]) << run;
    EXPECT_TRUE(rig.Export(4) == rig.Export(run)) << run;
  }
}

// A chunk whose keys repeat takes the path of chunk/repeats.cuh. Alone, this run is prepared ahead.
// In the batch it is not, and a block takes two bands.
TEST_F(CudaChunkScanTest, SomeKeysRepeat) {
  constexpr int kSessions = 20;
  for (const Family family : kErasingFamilies) {
    for (const DType dtype : {DType::kBf16, DType::kFp16}) {
      const OperatorSpec spec = TunedSpec(family, dtype, 1, 4);
      Rig rig(Device::kCuda, WithParallelKeys(spec),
              {.slots = kSessions + 1, .batch_tokens = 8000});
      Tokens tokens(spec, 390, 2);
      for (int token = 100; token < 250; ++token) {
        tokens.Fill(Role::kKey, token, 1);
        tokens.Fill(Role::kGate, token, -4);
      }
      const Bytes alone = rig.Prefill(Rig::kZeros, kSessions, tokens);
      EXPECT_TRUE(
          rig.MatchesReference({}, tokens, alone, kSessions, rig.ToleranceOf(Phase::kPrefill)));
      std::vector<Rig::Run> batch(kSessions, {Rig::kZeros, 0, tokens});
      for (int slot = 0; slot < kSessions; ++slot) batch[slot].to = slot;
      EXPECT_TRUE(rig.Advance(Phase::kPrefill, batch)[0] == alone) << NameOf(family);
      EXPECT_TRUE(rig.Export(0) == rig.Export(kSessions)) << NameOf(family);
    }
  }
}

// `kda` and `gdn` are split in time.
TEST_F(CudaChunkScanTest, AKeyRepeatsForThousandsOfTokens) {
  for (const Family family : kErasingFamilies) {
    const OperatorSpec spec = WithLogGate(family);
    Rig rig(Device::kCuda, WithParallelKeys(spec), {.batch_tokens = 2200});
    Tokens tokens(spec, 2200, 2);
    RepeatFirst(Role::kKey, tokens);
    tokens.SetDense(Role::kQuery, tokens.Dense(Role::kKey).data());
    tokens.Fill(Role::kGate, -0.004F);
    tokens.Fill(Role::kBeta, 3);
    EXPECT_TRUE(rig.MatchesReference({}, tokens, rig.Prefill(Rig::kZeros, 0, tokens), 0,
                                     rig.ToleranceOf(Phase::kPrefill)));
  }
}

class LongPrefillTest : public testing::TestWithParam<Family> {
  void SetUp() override { NeedGpu(); }
};

// Layers with so few heads are split in time. The short run shares the batch but not the split.
TEST_P(LongPrefillTest, SplitBesideAShortRun) {
  for (const auto& [dtype, most_key_dim] : {std::pair{DType::kBf16, 128},
                                            {DType::kFp16, 128},
                                            {DType::kBf16, 96},
                                            {DType::kBf16, 64}}) {
    OperatorSpec spec = TunedSpec(GetParam(), dtype, 2, 4);
    spec.key_dim = std::min(spec.key_dim, most_key_dim);
    Operator op = RandomOperator(spec, 1);
    for (float& bias : op.parameters.dt_bias) bias -= 3;  // So that state carries across spans.
    Tokens tokens(spec, 4171, 2);
    if (spec.gate == Gate::kLog && !IsStateSpace(spec.family) && !HasVectorState(spec.family)) {
      tokens.Fill(Role::kGate, -0.002F);
    }
    const Tokens few = tokens.Slice(7, 100);
    const std::vector<float> initial = RandomState(spec, 3);
    Rig rig(Device::kCuda, op, {.batch_tokens = 4300});
    rig.Import(0, initial);
    const Bytes alone = rig.Prefill(0, 2, tokens);

    const std::vector<Bytes> outputs =
        rig.Advance(Phase::kPrefill, {{Rig::kZeros, 1, few}, {0, 0, tokens}});
    const Tolerance tolerance = rig.ToleranceOf(Phase::kPrefill);
    EXPECT_TRUE(rig.MatchesReference({}, few, outputs[0], 1, tolerance));
    EXPECT_TRUE(rig.MatchesReference(initial, tokens, outputs[1], 0, tolerance));
    EXPECT_TRUE(outputs[1] == alone);
  }
}

// The first token still counts for a third at the end, so any drift in the decay shows.
TEST_P(LongPrefillTest, SlowDecay) {
  constexpr int kTokens = 65536;
  constexpr float kLogDecay = -1.0F / kTokens;
  OperatorSpec spec = MakeSpec(GetParam(), DType::kBf16, 1, 1,
                               TunedSpec(GetParam(), DType::kBf16, 1, 1).key_dim, 64);
  if (ErasesAndAdds(spec.family)) spec.gate = Gate::kLog;
  Operator op = RandomOperator(spec, 1);
  Tokens tokens(spec, kTokens, 2);
  if (op.parameters.dt_bias.empty()) {
    tokens.Fill(Role::kGate, HasVectorState(spec.family) ? -kLogDecay : kLogDecay);
  } else {
    std::ranges::fill(op.parameters.a_log, 0);
    for (float& bias : op.parameters.dt_bias) bias = std::log(-kLogDecay);
  }
  if (HasDeltaRule(spec.family) || ErasesAndAdds(spec.family)) tokens.Fill(Role::kBeta, -6);

  Rig rig(Device::kCuda, op, {.batch_tokens = kTokens});
  const std::vector<float> initial = RandomState(spec, 3);
  rig.Import(0, initial);
  EXPECT_TRUE(rig.MatchesReference(initial, tokens, rig.Prefill(0, 1, tokens), 1,
                                   rig.ToleranceOf(Phase::kPrefill)));
}
INSTANTIATE_TEST_SUITE_P(Cuda, LongPrefillTest, testing::ValuesIn(kFamilies),
                         [](const auto& info) { return std::string(NameOf(info.param)); });

}  // namespace
}  // namespace rondo::test
