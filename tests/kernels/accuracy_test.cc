// Every kernel against the float64 reference.
#include <algorithm>
#include <cmath>
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/rig.h"
#include "tests/support/specs.h"

namespace rondo::test {
namespace {

class AccuracyTest : public DeviceTest {
 protected:
  // In one prefill and in decode steps.
  void ExpectBothPhasesMatch(const Operator& op, const Tokens& tokens,
                             const std::vector<float>& initial) {
    Rig rig(GetParam(), op);
    rig.Import(0, initial);
    EXPECT_TRUE(rig.MatchesReference(initial, tokens, rig.Prefill(0, 1, tokens), 1,
                                     rig.ToleranceOf(Phase::kPrefill)))
        << "in prefill";

    Bytes output;
    for (int64_t done = 0, step = 0; done < tokens.count(); ++step) {
      const int64_t count = std::min(1 + step % kMaxDecodeTokens, tokens.count() - done);
      Extend(output, rig.Decode(0, tokens.Slice(done, count)));
      done += count;
    }
    EXPECT_TRUE(rig.MatchesReference(initial, tokens, output, 0, rig.ToleranceOf(Phase::kDecode)))
        << "in decode";
  }

  void ExpectBothPhasesMatch(const Operator& op, const Tokens& tokens) {
    ExpectBothPhasesMatch(op, tokens, RandomState(op.spec, 7));
  }

  void ExpectBothPhasesMatch(const OperatorSpec& spec, const Tokens& tokens) {
    ExpectBothPhasesMatch(RandomOperator(spec, 1), tokens);
  }
};
RONDO_ON_EACH_DEVICE(AccuracyTest);

constexpr Family kLogGateFamilies[] = {Family::kKda, Family::kGdn, Family::kGla, Family::kSimpleGla,
                                       Family::kRwkv7};

OperatorSpec WithLogGate(Family family) {
  OperatorSpec spec = TunedSpec(family, DType::kBf16, 1, 1);
  spec.gate = Gate::kLog;
  return spec;
}

void RepeatFirst(Role role, Tokens& tokens, int period = 1) {
  Bytes all;
  for (int64_t i = 0; i < tokens.count(); ++i) Extend(all, tokens.Slice(i % period, 1).Dense(role));
  tokens.SetDense(role, all.data());
}

constexpr Family kErasingFamilies[] = {Family::kKda, Family::kGdn, Family::kRwkv7};

// The k_k and k_a that training starts from. With them, `rwkv7` adds under the key that it erases.
Operator WithParallelKeys(const OperatorSpec& spec) {
  Operator op = RandomOperator(spec, 1);
  std::ranges::fill(op.parameters.k_k, 0.85F);
  std::ranges::fill(op.parameters.k_a, 1);
  return op;
}

TEST_P(AccuracyTest, AnyShape) {
  struct Sizes {
    int key_heads, value_heads, key_dim, value_dim;
  };
  constexpr Sizes kSizes[] = {{8, 32, 1, 3},    {2, 6, 33, 47},   {1, 3, 16, 256}, {2, 2, 256, 16},
                              {1, 2, 200, 130}, {1, 1, 509, 100}, {1, 1, 512, 512}};
  for (const Family family : kFamilies) {
    for (const DType dtype : kDTypes) {
      for (const auto& [key_heads, value_heads, key_dim, value_dim] : kSizes) {
        const OperatorSpec spec =
            MakeSpec(family, dtype, key_heads, value_heads, key_dim, value_dim);
        ExpectBothPhasesMatch(spec, Tokens(spec, 19, 2));
      }
    }
  }
}

TEST_P(AccuracyTest, TunedShapes) {
  for (const Family family : kFamilies) {
    for (const DType dtype : kDTypes) {
      const OperatorSpec spec = TunedSpec(family, dtype, 2, 4);
      ExpectBothPhasesMatch(spec, Tokens(spec, 333, 2));
    }
  }
}

// A chunk scan pads these keys, in whole panels or in part of one.
TEST_P(AccuracyTest, NarrowKeys) {
  for (const Family family : kFamilies) {
    if (!IsLinearAttention(family)) continue;
    for (const auto& [key_dim, value_dim] :
         {std::pair{64, 64}, {96, 192}, {8, 128}, {56, 64}, {72, 64}}) {
      const DType dtype = key_dim == 56 ? DType::kFp16 : DType::kBf16;
      const OperatorSpec spec = MakeSpec(family, dtype, 2, 4, key_dim, value_dim);
      for (const int tokens : {70, 400}) ExpectBothPhasesMatch(spec, Tokens(spec, tokens, 2));
    }
  }
}

TEST_P(AccuracyTest, OneStepKeepsSixDigitsOfState) {
  for (const OperatorSpec& spec : TunedAndOddSpecs()) {
    Rig rig(GetParam(), RandomOperator(spec, 1));
    const std::vector<float> initial = RandomState(spec, 2);
    const Tokens token(spec, 1, 3);
    rig.Import(0, initial);
    EXPECT_TRUE(
        rig.MatchesReference(initial, token, rig.Decode(0, token), 0,
                             {.output = RecurrentTolerance(spec.dtype).output, .state = 1e-6}));
  }
}

TEST_P(AccuracyTest, EveryGateAndOption) {
  for (const DType dtype : kDTypes) {
    for (const Family family : {Family::kKda, Family::kGdn}) {
      for (const Gate gate : {Gate::kLog, Gate::kSoftplus, Gate::kBounded}) {
        OperatorSpec spec = TunedSpec(family, dtype, 1, 3);
        spec.gate = gate;
        spec.lower_bound = gate == Gate::kBounded ? -5 : 0;
        spec.beta_scale = 2;
        spec.q_scale = 0.7F;
        ExpectBothPhasesMatch(spec, Tokens(spec, 70, 2));
      }
    }
    for (const Family family : {Family::kKda, Family::kGdn, Family::kRwkv7, Family::kMamba3}) {
      OperatorSpec spec = TunedSpec(family, dtype, 1, 3);
      spec.beta_as_given = true;
      spec.q_scale = 0.7F;
      ExpectBothPhasesMatch(spec, Tokens(spec, 70, 2));
    }
    for (const Family family : {Family::kSsd, Family::kMamba1, Family::kMamba3}) {
      OperatorSpec spec = TunedSpec(family, dtype, 1, 3);
      spec.dt_min = 0.02F;
      spec.dt_max = 0.05F;
      spec.q_scale = 0.7F;
      ExpectBothPhasesMatch(spec, Tokens(spec, 70, 2));
    }
  }
}

TEST_P(AccuracyTest, EveryFormOfMamba3) {
  for (const auto& [key_dim, value_dim] : {std::pair{128, 64}, {128, 40}, {6, 40}, {512, 40}}) {
    for (int rank = 0; rank <= kMaxMimoRank; ++rank) {
      OperatorSpec spec = MakeSpec(Family::kMamba3, DType::kBf16, 2, 4, key_dim, value_dim);
      spec.mimo_rank = rank;
      spec.angles = key_dim / 2;
      spec.gate = Gate::kHeavyTail;
      spec.min_rate = 0.5F;
      ExpectBothPhasesMatch(spec, Tokens(spec, 37, 2));
    }
  }
}

TEST_P(AccuracyTest, EveryFormOfMamba3OverSeveralChunks) {
  for (const auto& [key_dim, angles] : {std::pair{128, 64}, {128, 37}, {128, 3}, {64, 32}}) {
    for (int rank = 0; rank <= kMaxMimoRank; ++rank) {
      SCOPED_TRACE(angles);
      OperatorSpec spec =
          MakeSpec(Family::kMamba3, angles == 37 ? DType::kFp16 : DType::kBf16, 2, 4, key_dim, 64);
      spec.mimo_rank = rank;
      spec.angles = angles;
      spec.gate = Gate::kHeavyTail;
      spec.min_rate = 0.5F;
      ExpectBothPhasesMatch(spec, Tokens(spec, 150, 2));
    }
  }
}

TEST_P(AccuracyTest, Mamba3ForgetsAllOrNothing) {
  const OperatorSpec spec = TunedSpec(Family::kMamba3, DType::kBf16, 1, 2);
  for (const float rate : {-3e38F, 50.0F, 1e6F}) {
    SCOPED_TRACE(rate);
    Tokens tokens(spec, 70, 2);
    tokens.Fill(Role::kRate, rate);
    tokens.Fill(Role::kGate, 5, 30);
    tokens.Fill(Role::kGate, 40, -3e38F);
    ExpectBothPhasesMatch(spec, tokens);
  }
}

TEST_P(AccuracyTest, StrongOrNoDecay) {
  for (const Family family : kLogGateFamilies) {
    const OperatorSpec spec = WithLogGate(family);
    for (const float g : {0.0F, -5.0F, -26.0F, -316.0F, -1e4F, -3e38F}) {
      SCOPED_TRACE(g);
      Tokens tokens(spec, 70, 2);
      tokens.Fill(Role::kGate, g);
      ExpectBothPhasesMatch(spec, tokens);
    }
  }
}

TEST_P(AccuracyTest, SmallGatesCountAfterCliffs) {
  for (const Family family : kLogGateFamilies) {
    const OperatorSpec spec = WithLogGate(family);
    Tokens tokens(spec, 128, 2);
    for (const int token : {3, 16, 31, 64, 65, 66, 100}) tokens.Fill(Role::kGate, token, -1e9F);
    ExpectBothPhasesMatch(spec, tokens);
  }
}

TEST_P(AccuracyTest, HugeRawGates) {
  for (const Family family :
       {Family::kKda, Family::kGdn, Family::kSsd, Family::kMamba1, Family::kRwkv7}) {
    const OperatorSpec spec = TunedSpec(family, DType::kBf16, 1, 2);
    Tokens tokens(spec, 70, 2);
    tokens.Fill(Role::kGate, 5, 300);
    tokens.Fill(Role::kGate, 40, -3e38F);
    ExpectBothPhasesMatch(spec, tokens);
  }
}

TEST_P(AccuracyTest, RepeatedKey) {
  for (const Family family : kErasingFamilies) {
    const OperatorSpec spec = WithLogGate(family);
    for (const float g : {0.0F, -0.004F}) {
      SCOPED_TRACE(g);
      Tokens tokens(spec, 192, 2);
      RepeatFirst(Role::kKey, tokens);
      tokens.Fill(Role::kGate, g);
      tokens.Fill(Role::kBeta, 8);
      ExpectBothPhasesMatch(spec, tokens);
    }
  }
}

// Each update takes back an earlier one, so a chunk's updates cancel. The state starts from zero,
// since the outputs of a random one would be large enough to hide the errors.
TEST_P(AccuracyTest, RepeatedKeysOverwriteTheirValues) {
  struct Repeats {
    int keys;
    float g;
    float beta;
  };
  constexpr Repeats kCases[] = {{1, 0, 8},       {1, 0, 7},      {1, 0, 5},       {1, -1e-4F, 8},
                                {1, -0.004F, 8}, {1, -0.03F, 8}, {1, -0.001F, 3}, {1, -0.001F, 0},
                                {2, -0.004F, 8}, {5, -0.004F, 8}};
  for (const Family family : kErasingFamilies) {
    const OperatorSpec spec = WithLogGate(family);
    for (const auto& [keys, g, beta] : kCases) {
      SCOPED_TRACE(testing::Message() << keys << " keys, g " << g << ", beta " << beta);
      Tokens tokens(spec, 190, 2);
      RepeatFirst(Role::kKey, tokens, keys);
      tokens.Fill(Role::kGate, g);
      tokens.Fill(Role::kBeta, beta);
      ExpectBothPhasesMatch(WithParallelKeys(spec), tokens, std::vector<float>(StateFloats(spec)));
    }
  }
}

// Each token erases just what the last one added.
TEST_P(AccuracyTest, Rwkv7RepeatsAToken) {
  const OperatorSpec spec = WithLogGate(Family::kRwkv7);
  const Operator op = WithParallelKeys(spec);
  for (const float g : {0.0F, -0.004F}) {
    SCOPED_TRACE(g);
    Tokens tokens(spec, 500, 2);
    for (const Role role : {Role::kKey, Role::kValue}) RepeatFirst(role, tokens);
    tokens.Fill(Role::kGate, g);
    tokens.Fill(Role::kBeta, 1);
    ExpectBothPhasesMatch(op, tokens);
  }
}

// Around the decay at which a chunk scan takes a chunk's tokens one by one. One channel decides.
TEST_P(AccuracyTest, Rwkv7WithOneSteepChannel) {
  const OperatorSpec spec = WithLogGate(Family::kRwkv7);
  Tokens tokens(spec, 450, 2);
  for (int token = 0; token < tokens.count(); ++token) {
    constexpr float kGates[] = {-0.62F, -0.64F, -0.3F, -2};
    const int chunk = token / kChunkTokens;
    tokens.Set(Role::kGate, token, int64_t{9} * chunk, kGates[chunk % 4]);
  }
  ExpectBothPhasesMatch(spec, tokens);
}

TEST_P(AccuracyTest, ZeroKeysAndQueries) {
  for (const Family family : kErasingFamilies) {
    const OperatorSpec spec = TunedSpec(family, DType::kBf16, 1, 1);
    Tokens tokens(spec, 70, 2);
    for (const int token : {0, 17, 64}) tokens.Fill(Role::kKey, token, 0);
    tokens.Fill(Role::kQuery, 9, 0);
    ExpectBothPhasesMatch(spec, tokens);
  }
}

// An fp16 model's state may exceed fp16 while its outputs do not.
TEST_P(AccuracyTest, StateBeyondTheRangeOfFp16) {
  OperatorSpec spec = TunedSpec(Family::kSimpleGla, DType::kFp16, 1, 1);
  spec.q_scale = 1e-6F;
  Rig rig(GetParam(), RandomOperator(spec, 1));
  std::vector<float> initial = RandomState(spec, 2);
  for (float& s : initial) s *= 1e6F;
  const Tokens tokens(spec, 70, 3);
  rig.Import(0, initial);
  EXPECT_TRUE(rig.MatchesReference(initial, tokens, rig.Prefill(0, 1, tokens), 1,
                                   rig.ToleranceOf(Phase::kPrefill)));
}

TEST_P(AccuracyTest, ThousandsOfDecodeSteps) {
  for (const Family family : kFamilies) {
    const OperatorSpec spec = MakeSpec(family, DType::kBf16, 1, 2, 32, 32);
    Rig rig(GetParam(), RandomOperator(spec, 1));
    const Tokens tokens(spec, 3000, 2);
    Bytes output = rig.Advance(Phase::kDecode, {{Rig::kZeros, 0, tokens.Slice(0, 3)}})[0];
    for (int64_t done = 3; done < tokens.count(); done += 3) {
      Extend(output, rig.Decode(0, tokens.Slice(done, 3)));
    }
    EXPECT_TRUE(rig.MatchesReference({}, tokens, output, 0, RecurrentTolerance(spec.dtype)));
  }
}

// With 2,600 rows, each key head of `mamba1` ends in part of a band. A crowd of `rwkv7` takes
// another tiling than one session does.
TEST_P(AccuracyTest, AWideLayerHasTheSameBitsInACrowd) {
  constexpr int kCrowd = 6;
  for (const OperatorSpec& spec : {MakeSpec(Family::kMamba1, DType::kBf16, 2, 2, 16, 2600),
                                   MakeSpec(Family::kMamba1, DType::kFp16, 2, 4, 16, 640),
                                   TunedSpec(Family::kRwkv7, DType::kBf16, 32, 384)}) {
    SCOPED_TRACE(Describe(spec));
    Rig rig(GetParam(), RandomOperator(spec, 1), {.slots = kCrowd + 1});
    for (const auto& [phase, count] : {std::pair{Phase::kDecode, 5}, {Phase::kPrefill, 37}}) {
      const Tokens tokens(spec, count, 2);
      std::vector<Rig::Run> crowd(kCrowd, {Rig::kZeros, 0, tokens});
      for (int slot = 0; slot < kCrowd; ++slot) crowd[slot].to = slot;
      const Bytes alone = rig.Advance(phase, {{Rig::kZeros, kCrowd, tokens}})[0];
      EXPECT_TRUE(rig.MatchesReference({}, tokens, alone, kCrowd, rig.ToleranceOf(phase)));
      EXPECT_TRUE(rig.Advance(phase, crowd).back() == alone);
      EXPECT_TRUE(rig.Export(kCrowd - 1) == rig.Export(kCrowd));

      // The second of these drafts replays the first.
      const Tokens few = tokens.Slice(0, 3);
      for (int slot = 0; slot < kCrowd; ++slot) crowd[slot] = {slot, slot, few, true};
      for (int draft = 0; draft < 2; ++draft) {
        EXPECT_TRUE(rig.Advance(Phase::kDecode, crowd).back() == rig.Decode(kCrowd, few));
      }
    }
  }
}

class CudaWindowTest : public testing::Test {
  void SetUp() override { NeedGpu(); }

 protected:
  static void ExpectSameBitsBesideAShortRun(const OperatorSpec& spec, int count) {
    Rig rig(Device::kCuda, RandomOperator(spec, 1), {.slots = 3, .batch_tokens = 8000});
    const Tokens tokens(spec, count, 2);
    const auto alone = rig.Advance(Phase::kPrefill, {{Rig::kZeros, 0, tokens}});
    const auto crowd = rig.Advance(
        Phase::kPrefill, {{Rig::kZeros, 1, tokens}, {Rig::kZeros, 2, tokens.Slice(5, 70)}});
    EXPECT_TRUE(alone[0] == crowd[0]);
    EXPECT_TRUE(rig.Export(0) == rig.Export(1));
  }
};

// Too short to split in time, and too few heads to fill the GPU: they are prepared ahead, in
// windows. In a crowd they are not.
TEST_F(CudaWindowTest, SeveralWindowsOfKda) {
  const OperatorSpec spec = TunedSpec(Family::kKda, DType::kFp16, 2, 16);
  Rig rig(Device::kCuda, RandomOperator(spec, 1), {.slots = 6, .batch_tokens = 4000});
  const Tokens tokens(spec, 2400, 2);
  const Tokens few = tokens.Slice(5, 70);
  const auto pair = rig.Advance(Phase::kPrefill, {{Rig::kZeros, 0, few}, {Rig::kZeros, 1, tokens}});
  const auto crowd = rig.Advance(Phase::kPrefill, {{Rig::kZeros, 2, few},
                                                   {Rig::kZeros, 3, tokens},
                                                   {Rig::kZeros, 4, few},
                                                   {Rig::kZeros, 5, few}});
  EXPECT_TRUE(rig.MatchesReference({}, tokens, pair[1], 1, rig.ToleranceOf(Phase::kPrefill)));
  for (const int run : {0, 1}) {
    EXPECT_TRUE(pair[run] == crowd[run]);
    EXPECT_TRUE(rig.Export(run) == rig.Export(2 + run));
  }
}

TEST_F(CudaWindowTest, SeveralWindowsOfGdn) {
  ExpectSameBitsBesideAShortRun(TunedSpec(Family::kGdn, DType::kFp16, 2, 32), 7500);
}

TEST_F(CudaWindowTest, SeveralWindowsOfRwkv7) {
  ExpectSameBitsBesideAShortRun(TunedSpec(Family::kRwkv7, DType::kFp16, 2, 32), 3000);
}

// A chunk whose keys repeat takes other steps. Alone, this run is prepared ahead. In the crowd it
// is not, and a block takes two bands.
TEST_F(CudaWindowTest, SomeKeysRepeat) {
  constexpr int kCrowd = 20;
  for (const Family family : kErasingFamilies) {
    for (const DType dtype : {DType::kBf16, DType::kFp16}) {
      const OperatorSpec spec = TunedSpec(family, dtype, 1, 4);
      Rig rig(Device::kCuda, WithParallelKeys(spec), {.slots = kCrowd + 1, .batch_tokens = 8000});
      Tokens tokens(spec, 390, 2);
      for (int token = 100; token < 250; ++token) {
        tokens.Fill(Role::kKey, token, 1);
        tokens.Fill(Role::kGate, token, -4);
      }
      const Bytes alone = rig.Prefill(Rig::kZeros, kCrowd, tokens);
      EXPECT_TRUE(
          rig.MatchesReference({}, tokens, alone, kCrowd, rig.ToleranceOf(Phase::kPrefill)));
      std::vector<Rig::Run> crowd(kCrowd, {Rig::kZeros, 0, tokens});
      for (int slot = 0; slot < kCrowd; ++slot) crowd[slot].to = slot;
      EXPECT_TRUE(rig.Advance(Phase::kPrefill, crowd)[0] == alone) << NameOf(family);
      EXPECT_TRUE(rig.Export(0) == rig.Export(kCrowd)) << NameOf(family);
    }
  }
}

// `kda` and `gdn` are split in time.
TEST_F(CudaWindowTest, AKeyRepeatsForThousandsOfTokens) {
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
    for (float& bias : op.parameters.dt_bias) bias -= 3;  // So that a span remembers the last.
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
