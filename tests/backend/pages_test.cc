// What the engine relies on when a state has pages. The rig fills each page with NaN before it is
// handed out, so all the tests of networks also show that stale rows are never read.
#include <algorithm>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backend/subject.h"

namespace rondo::test {
namespace {

class PagesTest : public DeviceTest {};
RONDO_ON_EACH_DEVICE(PagesTest);

TEST_P(PagesTest, ARestoreBringsBackBothTheSlotAndThePages) {
  ForEachNetworkWithAttention([](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {});
    rig.Advance({{kZeros, 0, kPrefill, subject.Tokens(50, 1)}});
    const std::vector<float> saved = rig.Export(0);
    const Step more = {0, 0, kPrefill, subject.Tokens(20, 2)};
    const Bytes first = rig.Advance({more})[0];
    const std::vector<float> after = rig.Export(0);
    for (int round = 0; round < 5; ++round) {
      rig.Import(0, saved);
      ASSERT_TRUE(rig.Advance({more})[0] == first) << round;
      ASSERT_TRUE(rig.Export(0) == after) << round;
    }
  });
}

TEST_P(PagesTest, StaleValuesInAReusedPageChangeNothing) {
  ForEachNetworkWithAttention([](const Subject& subject) {
    ProgramRig used(GetParam(), subject.program(), {});
    ProgramRig fresh(GetParam(), subject.program(), {.stale = std::byte{0}});
    for (const int count : {1, 17}) {
      const Step start = {kZeros, 0, PhaseOf(count), subject.Tokens(count, 1)};
      const Step next = {0, 0, kDecode, subject.Tokens(1, 2)};
      for (const Step& run : {start, next})
        EXPECT_TRUE(used.Advance({run}) == fresh.Advance({run}));
    }
  });
}

TEST_P(PagesTest, ADraftCanCrossTheEndOfAPageAndBeTakenBack) {
  constexpr int kTwin = 1;
  constexpr int kDraft = 4;
  ForEachNetworkWithAttention([](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {});
    rig.Advance({{kZeros, 2, kPrefill, subject.Tokens(kPageTokens - 2, 1)}});
    const Bytes draft = subject.Tokens(kDraft, 2);
    for (int kept = 0; kept <= kDraft; ++kept) {
      SCOPED_TRACE(kept);
      rig.Fork(2, 0);
      rig.Fork(2, kTwin);
      const Bytes drafted = rig.Advance({{0, 0, kDecode, draft, Readout::kOutput, true}})[0];
      Bytes stepped;
      for (int i = 0; i < kept; ++i) {
        Extend(stepped, rig.Advance({{kTwin, kTwin, kDecode, subject.Slice(draft, i, 1)}})[0]);
      }
      EXPECT_TRUE(std::equal(stepped.begin(), stepped.end(), drafted.begin()));

      const Bytes next = subject.Tokens(3, 3);
      EXPECT_TRUE(
          rig.Advance(
              {{.from = 0, .to = 0, .phase = kDecode, .input = next, .rewind = kDraft - kept}}) ==
          rig.Advance({{kTwin, kTwin, kDecode, next}}));
      EXPECT_TRUE(rig.Export(0) == rig.Export(kTwin));
    }
  });
}

// The first page is shared, and the second is copied: by a fork, and by a batch.
TEST_P(PagesTest, CopiesOfASessionContinueIndependently) {
  constexpr int kUnshared = 3;
  ForEachNetworkWithAttention([](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {});
    const Bytes history = subject.Tokens(kPageTokens + 30, 1);
    rig.Advance({{kZeros, 0, kPrefill, history}});
    rig.Fork(0, 1);
    std::vector<Step> runs = {{0, 2, kPrefill, subject.Tokens(40, 2)},
                              {1, 1, kDecode, subject.Tokens(2, 3)}};
    std::vector<Bytes> outputs = rig.Advance(runs);
    runs.push_back({0, 0, kDecode, subject.Tokens(1, 4)});
    outputs.push_back(rig.Advance({runs.back()})[0]);

    for (size_t i = 0; i < runs.size(); ++i) {
      rig.Advance({{kZeros, kUnshared, kPrefill, history}});
      EXPECT_TRUE(rig.Advance({{kUnshared, kUnshared, runs[i].phase, runs[i].input}})[0] ==
                  outputs[i])
          << i;
      EXPECT_TRUE(rig.Export(kUnshared) == rig.Export(runs[i].to)) << i;
    }
  });
}

}  // namespace
}  // namespace rondo::test
