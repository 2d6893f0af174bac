// What the engine relies on, checked on each back end.
#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/rig.h"
#include "tests/support/specs.h"

namespace rondo::test {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class ContractTest : public DeviceTest {
 protected:
  template <typename Check>
  void ForEachOperator(const Rig::Options& options, Check check) {
    for (const OperatorSpec& spec : TunedAndOddSpecs()) {
      SCOPED_TRACE(Describe(spec));
      Rig rig(GetParam(), RandomOperator(spec, 1), options);
      check(rig, spec);
    }
  }
};
RONDO_ON_EACH_DEVICE(ContractTest);

TEST_P(ContractTest, ExportReturnsWhatWasImported) {
  ForEachOperator({}, [](Rig& rig, const OperatorSpec& spec) {
    rig.Import(1, RandomState(spec, 2));
    rig.Decode(1, Tokens(spec, 1, 3));  // Leaves a journal, which the import must discard.
    rig.Import(1, RandomState(spec, 4));
    EXPECT_TRUE(rig.Export(1) == RandomState(spec, 4));
  });
}

TEST_P(ContractTest, AReusedSlotLeaksNothing) {
  ForEachOperator({}, [](Rig& rig, const OperatorSpec& spec) {
    for (const Phase phase : {Phase::kDecode, Phase::kPrefill}) {
      rig.Import(0, std::vector<float>(StateFloats(spec), kNan));
      rig.Decode(0, Tokens(spec, 2, 2));
      const Tokens tokens(spec, 5, 3);
      const Bytes output = rig.Advance(phase, {{Rig::kZeros, 0, tokens}})[0];
      EXPECT_TRUE(rig.MatchesReference({}, tokens, output, 0, rig.ToleranceOf(phase)));
    }
  });
}

TEST_P(ContractTest, PrefillIntoAnotherSlotKeepsTheReadSlot) {
  ForEachOperator({}, [](Rig& rig, const OperatorSpec& spec) {
    rig.Import(0, RandomState(spec, 2));
    rig.Advance(Phase::kDecode,
                {{.from = 0, .to = 0, .tokens = Tokens(spec, 4, 3), .draft = true}});
    const std::vector<float> whole_draft = rig.Export(0);
    const std::vector<float> half_draft = rig.Export(0, 2);

    const Tokens tokens(spec, 20, 4);
    const Bytes output =
        rig.Advance(Phase::kPrefill, {{.from = 0, .to = 1, .tokens = tokens, .rewind = 2}})[0];
    EXPECT_TRUE(
        rig.MatchesReference(half_draft, tokens, output, 1, rig.ToleranceOf(Phase::kPrefill)));
    EXPECT_TRUE(rig.Export(0) == whole_draft);
  });
}

TEST_P(ContractTest, ARunOfNoTokensInABatchKeepsItsState) {
  ForEachOperator({}, [](Rig& rig, const OperatorSpec& spec) {
    for (const Phase phase : {Phase::kDecode, Phase::kPrefill}) {
      rig.Import(1, RandomState(spec, 2));
      const Tokens some(spec, 3, 3);
      rig.Advance(phase,
                  {{Rig::kZeros, 0, some}, {1, 1, some.Slice(0, 0)}, {Rig::kZeros, 2, some}});
      EXPECT_TRUE(rig.Export(1) == RandomState(spec, 2));
    }
  });
}

TEST_P(ContractTest, SlicingAtChunksChangesNoBits) {
  ForEachOperator({}, [](Rig& rig, const OperatorSpec& spec) {
    const Tokens tokens(spec, 3 * kChunkTokens + 1, 2);
    rig.Import(0, RandomState(spec, 3));
    const Bytes whole = rig.Prefill(0, 1, tokens);
    Bytes sliced = rig.Prefill(0, 2, tokens.Slice(0, kChunkTokens));
    Extend(sliced, rig.Prefill(2, 2, tokens.Slice(kChunkTokens, int64_t{2} * kChunkTokens)));
    Extend(sliced, rig.Prefill(2, 2, tokens.Slice(tokens.count() - 1, 1)));
    EXPECT_TRUE(sliced == whole);
    EXPECT_TRUE(rig.Export(2) == rig.Export(1));
  });
}

// The batch is large enough to change how a chunk scan shares out its blocks.
TEST_P(ContractTest, OtherRunsInTheBatchChangeNoBits) {
  constexpr int kSessions = 70;
  ForEachOperator(
      {.slots = kSessions + 1, .batch_tokens = 2048}, [](Rig& rig, const OperatorSpec& spec) {
        for (const Phase phase : {Phase::kPrefill, Phase::kDecode}) {
          const bool prefill = phase == Phase::kPrefill;
          const Tokens mine(spec, prefill ? 300 : 3, 2);
          std::vector<Rig::Run> batch;
          batch.reserve(kSessions);
          for (int slot = 0; slot < kSessions; ++slot) {
            batch.push_back({prefill ? Rig::kZeros : slot, slot,
                             slot == 40 ? mine : Tokens(spec, 1 + slot % 8, 100 + slot)});
          }
          const Bytes alone =
              rig.Advance(phase, {{prefill ? Rig::kZeros : kSessions, kSessions, mine}})[0];
          EXPECT_TRUE(rig.Advance(phase, batch)[40] == alone);
          EXPECT_TRUE(rig.Export(40) == rig.Export(kSessions));
        }
      });
}

TEST_P(ContractTest, NanInTheNextRunsTokensDoesNotReachAPrefill) {
  ForEachOperator({.batch_tokens = 1600}, [](Rig& rig, const OperatorSpec& spec) {
    Tokens poison(spec, kChunkTokens, 2);
    for (const InputTensor& input : InputTensors(spec)) poison.Fill(input.role, kNan);
    for (const int length : {1, 63, 64, 65, 1500}) {
      SCOPED_TRACE(length);
      const Tokens tokens(spec, length, 3);
      const Bytes output =
          rig.Advance(Phase::kPrefill, {{Rig::kZeros, 0, tokens}, {Rig::kZeros, 1, poison}})[0];
      EXPECT_TRUE(rig.MatchesReference({}, tokens, output, 0, rig.ToleranceOf(Phase::kPrefill)));
    }
  });
}

TEST_P(ContractTest, JobsInFlightOnTwoLanesBothMatchTheReference) {
  ForEachOperator({}, [](Rig& rig, const OperatorSpec& spec) {
    const Tokens prompt(spec, 200, 2);
    const Tokens step(spec, 1, 3);
    rig.Start(0, Phase::kPrefill, {{Rig::kZeros, 0, prompt}});
    rig.Start(1, Phase::kDecode, {{Rig::kZeros, 1, step}});
    const Bytes decoded = rig.Finish(1)[0];
    const Bytes prefilled = rig.Finish(0)[0];
    EXPECT_TRUE(rig.MatchesReference({}, step, decoded, 1, rig.ToleranceOf(Phase::kDecode)));
    EXPECT_TRUE(rig.MatchesReference({}, prompt, prefilled, 0, rig.ToleranceOf(Phase::kPrefill)));
  });
}

// One session takes random steps, drafts, rewinds and prefills through the journal. Its twin gets
// only the tokens that were kept, one at a time, and rewrites its state after each.
void ExpectJournalChangesNoBits(Device device, const OperatorSpec& spec) {
  SCOPED_TRACE(Describe(spec));
  const Operator op = RandomOperator(spec, 1);
  Rig rig(device, op);
  Rig twin(device, op, {.write_back_period = 1});
  rig.Import(0, RandomState(spec, 2));
  twin.Import(0, RandomState(spec, 2));

  std::mt19937 random(3);
  int slot = 0;
  int rewind = 0;
  for (int step = 0; step < 80; ++step) {
    SCOPED_TRACE(step);
    if (random() % 12 == 0) {
      const Tokens tokens(spec, 10, random());
      const Rig::Run run = {.from = slot, .to = 1 - slot, .tokens = tokens, .rewind = rewind};
      ASSERT_TRUE(rig.Advance(Phase::kPrefill, {run})[0] == twin.Prefill(0, 0, tokens));
      slot = run.to;
      rewind = 0;
      continue;
    }
    const int count = random() % 2 == 0 ? 1 : 1 + random() % kMaxDecodeTokens;
    const Tokens tokens(spec, count, random());
    const bool draft = spec.drafts && random() % 2 == 0;
    const Bytes output = rig.Advance(Phase::kDecode, {{slot, slot, tokens, draft, rewind}})[0];
    rewind = draft ? random() % (count + 1) : 0;

    Bytes kept;
    for (int token = 0; token < count - rewind; ++token)
      Extend(kept, twin.Decode(0, tokens.Slice(token, 1)));
    ASSERT_TRUE(std::equal(kept.begin(), kept.end(), output.begin()));
    ASSERT_TRUE(rig.Export(slot, rewind) == twin.Export(0));
  }
}

TEST_P(ContractTest, JournalAndDraftsChangeNoBits) {
  for (OperatorSpec spec : TunedAndOddSpecs()) {
    ExpectJournalChangesNoBits(GetParam(), spec);
    spec.drafts = false;
    ExpectJournalChangesNoBits(GetParam(), spec);
  }
  for (const int key_dim : {250, 512}) {
    ExpectJournalChangesNoBits(GetParam(), MakeSpec(Family::kKda, DType::kFp16, 1, 2, key_dim, 40));
  }
}

TEST_P(ContractTest, ADraftOutlastsAnExportAndAFork) {
  ForEachOperator({}, [](Rig& rig, const OperatorSpec& spec) {
    rig.Import(0, RandomState(spec, 2));
    // The rounds take the draft all the way round the journal.
    for (int round = 0; round < 5; ++round) {
      rig.Advance(Phase::kDecode,
                  {{.from = 0, .to = 0, .tokens = Tokens(spec, 5, round), .draft = true}});
      rig.Import(1, rig.Export(0, /*rewind=*/1, /*draft_tokens=*/4), 4);
      for (int rewind = 0; rewind <= 4; ++rewind) {
        ASSERT_TRUE(rig.Export(1, rewind) == rig.Export(0, 1 + rewind));
      }
      rig.Fork(0, 2, /*rewind=*/2);
      const Tokens next(spec, 2, 9);
      ASSERT_TRUE(
          rig.Decode(2, next) ==
          rig.Advance(Phase::kDecode, {{.from = 1, .to = 1, .tokens = next, .rewind = 1}})[0]);
    }
  });
}

// There are more states than fit in a GPU lane's scratch memory, so it exports them in groups.
TEST_P(ContractTest, ManyStatesMoveInOneJob) {
  constexpr int kSlots = 40;
  const OperatorSpec spec = TunedSpec(Family::kKda, DType::kBf16, 32, 32);
  Rig rig(GetParam(), RandomOperator(spec, 1), {.slots = kSlots});
  std::vector<Rig::Run> runs;
  runs.reserve(kSlots);
  for (int slot = 0; slot < kSlots; ++slot)
    runs.push_back({Rig::kZeros, slot, Tokens(spec, 1, slot), true});
  rig.Advance(Phase::kDecode, runs);

  std::vector<std::vector<float>> states = rig.ExportFirst(kSlots);
  for (int slot = 0; slot < kSlots; ++slot) EXPECT_TRUE(states[slot] == rig.Export(slot)) << slot;
  std::ranges::reverse(states);
  rig.ImportFirst(states);
  EXPECT_TRUE(rig.ExportFirst(kSlots) == states);
}

TEST_P(ContractTest, ADraftFromZerosRewindsToZeros) {
  ForEachOperator({}, [](Rig& rig, const OperatorSpec& spec) {
    rig.Import(0, RandomState(spec, 2));
    const Tokens tokens(spec, 8, 3);
    const Bytes output = rig.Advance(
        Phase::kDecode, {{.from = Rig::kZeros, .to = 0, .tokens = tokens, .draft = true}})[0];
    EXPECT_TRUE(rig.MatchesReference({}, tokens, output, 0, rig.ToleranceOf(Phase::kDecode)));
    EXPECT_TRUE(std::ranges::all_of(rig.Export(0, 8), [](float s) { return s == 0; }));
  });
}

}  // namespace
}  // namespace rondo::test
