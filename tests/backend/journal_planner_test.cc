#include "server/backend/journal_planner.h"

#include <random>

#include "gtest/gtest.h"
#include "tests/support/specs.h"

namespace rondo::test {
namespace {

const OperatorSpec kSpec = TunedSpec(Family::kKda, DType::kBf16, 32, 32);

Slot SlotAt(int number) { return Slot{number * SlotBytes(kSpec)}; }

TEST(JournalPlannerTest, SessionsThatStartTogetherWriteBackOnDifferentSteps) {
  constexpr int kSessions = 64;
  struct Case {
    int tokens;
    bool draft;
  };
  for (const auto& [tokens, draft] :
       {Case{1, false}, Case{2, false}, Case{2, true}, Case{4, true}}) {
    JournalPlanner planner({.programs = {Operator{kSpec}}});
    for (int i = 0; i < kSessions; ++i) planner.PlanImport(0, {.slot = SlotAt(i)});
    for (int step = 0; step < 30; ++step) {
      int write_backs = 0;
      for (int i = 0; i < kSessions; ++i) {
        const TokenRun run = {
            .read_slot = SlotAt(i), .write_slot = SlotAt(i), .num_tokens = tokens, .draft = draft};
        write_backs += planner.PlanRun(0, run).persist != Persist::kEntries;
      }
      // A first draft finds some journals empty, with nothing to write.
      if (draft && step == 0) continue;
      EXPECT_EQ(write_backs, kSessions * tokens / kJournalSteps)
          << tokens << " tokens, step " << step;
    }
  }
}

TEST(JournalPlannerTest, EntriesThatCostMoreToReplayAreWrittenBackSooner) {
  const auto write_backs_in_40_steps = [](const OperatorSpec& spec) {
    JournalPlanner planner({.programs = {Operator{spec}}});
    planner.PlanImport(0, {.slot = Slot{0}});
    int count = 0;
    for (int step = 0; step < 40; ++step) {
      const TokenRun run = {.read_slot = Slot{0}, .write_slot = Slot{0}, .num_tokens = 1};
      count += planner.PlanRun(0, run).persist == Persist::kState;
    }
    return count;
  };
  OperatorSpec mamba3 = TunedSpec(Family::kMamba3, DType::kBf16, 1, 8);
  EXPECT_EQ(write_backs_in_40_steps(mamba3), 6);
  mamba3.mimo_rank = 4;
  EXPECT_EQ(write_backs_in_40_steps(mamba3), 10);
  EXPECT_EQ(write_backs_in_40_steps(TunedSpec(Family::kRwkv7, DType::kBf16, 8, 8)), 8);
  EXPECT_EQ(write_backs_in_40_steps(MakeSpec(Family::kRwkv7, DType::kBf16, 1, 1, 2, 2)), 40);
}

TEST(JournalPlannerTest, NewEntriesNeverOverwriteThoseBeingReplayed) {
  for (const bool drafts : {false, true}) {
    OperatorSpec spec = kSpec;
    spec.drafts = drafts;
    JournalPlanner planner({.programs = {Operator{spec}}});
    std::mt19937 random(1);
    TokenRun run = {.read_slot = SlotAt(0), .write_slot = SlotAt(0)};
    for (int step = 0; step < 5000; ++step) {
      run.rewind = run.draft ? random() % (run.num_tokens + 1) : 0;
      run.num_tokens = random() % (kMaxDecodeTokens + 1);
      run.draft = drafts && random() % 2 == 0;
      const Segment segment = planner.PlanRun(0, run);
      const int written = segment.persist == Persist::kState ? 0 : segment.num_tokens;
      ASSERT_GE(segment.journal_length, 0);
      ASSERT_LE(segment.journal_length, kJournalSteps);
      ASSERT_LE(segment.journal_length + written, SlotLayoutOf(spec).ring);
    }
  }
}

TEST(JournalPlannerTest, WithoutDraftsAJournalIsAtMostAQuarterOfTheStateForEachRank) {
  for (const Family family : kFamilies) {
    OperatorSpec spec = MakeSpec(family, DType::kBf16, 32, 32, 128, 128);
    spec.drafts = false;
    const int rank = ErasesAndAdds(family) ? 2 : 1;
    EXPECT_LE(SlotBytes(spec) - StateBytes(spec), rank * StateBytes(spec) / 4) << Describe(spec);
  }
}

}  // namespace
}  // namespace rondo::test
