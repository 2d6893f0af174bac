// Every kernel against the float64 reference.
#include <algorithm>
#include <vector>

#include "gtest/gtest.h"
#include "tests/kernels/repeated_keys.h"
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

TEST_P(AccuracyTest, Mamba3WithExtremeDecayRates) {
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

TEST_P(AccuracyTest, SmallGatesStillCountAfterHugeOnes) {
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

// If any channel decays below 2^-58 within a chunk, the scan takes that chunk's tokens one by one.
// Over 64 tokens, a gate of -0.62 stays just above that limit, and -0.64 falls just below.
TEST_P(AccuracyTest, Rwkv7WithOneStronglyDecayingChannel) {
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

// On the GPU, tensor cores sum this form's products, and they do not round to the nearest.
TEST_P(AccuracyTest, MultiInputMamba3KeepsFiveDigitsOverALongMemory) {
  OperatorSpec spec = TunedSpec(Family::kMamba3, DType::kBf16, 1, 1);
  spec.mimo_rank = 4;
  Rig rig(GetParam(), RandomOperator(spec, 1));
  Tokens tokens(spec, 2000, 2);
  tokens.Fill(Role::kRate, -4);
  tokens.Fill(Role::kAngle, 0);  // Or the angles' own rounding would add up.
  Bytes output = rig.Advance(Phase::kDecode, {{Rig::kZeros, 0, tokens.Slice(0, 2)}})[0];
  for (int64_t done = 2; done < tokens.count(); done += 2) {
    Extend(output, rig.Decode(0, tokens.Slice(done, 2)));
  }
  EXPECT_TRUE(rig.MatchesReference(
      {}, tokens, output, 0, {.output = RecurrentTolerance(spec.dtype).output, .state = 1e-5}));
}

// With 2,600 rows, each key head of `mamba1` ends in part of a band. A batch of `rwkv7` takes
// another tiling than one session does.
TEST_P(AccuracyTest, AWideLayerHasTheSameBitsInABatch) {
  constexpr int kSessions = 6;
  for (const OperatorSpec& spec : {MakeSpec(Family::kMamba1, DType::kBf16, 2, 2, 16, 2600),
                                   MakeSpec(Family::kMamba1, DType::kFp16, 2, 4, 16, 640),
                                   TunedSpec(Family::kRwkv7, DType::kBf16, 32, 384)}) {
    SCOPED_TRACE(Describe(spec));
    Rig rig(GetParam(), RandomOperator(spec, 1), {.slots = kSessions + 1});
    for (const auto& [phase, count] : {std::pair{Phase::kDecode, 5}, {Phase::kPrefill, 37}}) {
      const Tokens tokens(spec, count, 2);
      std::vector<Rig::Run> batch(kSessions, {Rig::kZeros, 0, tokens});
      for (int slot = 0; slot < kSessions; ++slot) batch[slot].to = slot;
      const Bytes alone = rig.Advance(phase, {{Rig::kZeros, kSessions, tokens}})[0];
      EXPECT_TRUE(rig.MatchesReference({}, tokens, alone, kSessions, rig.ToleranceOf(phase)));
      EXPECT_TRUE(rig.Advance(phase, batch).back() == alone);
      EXPECT_TRUE(rig.Export(kSessions - 1) == rig.Export(kSessions));

      // The second of these drafts replays the first.
      const Tokens few = tokens.Slice(0, 3);
      for (int slot = 0; slot < kSessions; ++slot) batch[slot] = {slot, slot, few, true};
      for (int draft = 0; draft < 2; ++draft) {
        EXPECT_TRUE(rig.Advance(Phase::kDecode, batch).back() == rig.Decode(kSessions, few));
      }
    }
  }
}

}  // namespace
}  // namespace rondo::test
