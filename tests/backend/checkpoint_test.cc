// What the prefix cache relies on: checkpoints, the states that a prefill stores on its way.
#include <algorithm>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backend/subject.h"

namespace rondo::test {
namespace {

class PrefillCheckpointTest : public DeviceTest {};
RONDO_ON_EACH_DEVICE(PrefillCheckpointTest);

Step Prefill(int from, int to, Bytes input, std::vector<ProgramRig::Checkpoint> checkpoints = {}) {
  return {.from = from,
          .to = to,
          .phase = kPrefill,
          .input = std::move(input),
          .checkpoints = std::move(checkpoints)};
}

// The runs start at odd rows of their batch, and one of them has a journal to replay.
TEST_P(PrefillCheckpointTest, HasTheBitsOfARunThatEndsThere) {
  constexpr int kHistory = 0;
  constexpr int kCut = 1;
  ForEachLanguageModel([](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {.slots = 10, .batch_tokens = 1024});
    rig.Advance({Prefill(kZeros, kHistory, subject.Tokens(11, 1))});
    rig.Advance({{kHistory, kHistory, kDecode, subject.Tokens(2, 2)}});
    const std::vector<Step> runs = {
        Prefill(kHistory, 2, subject.Tokens(150, 3), {{128, 3}}),
        Prefill(kZeros, 4, subject.Tokens(192, 4), {{64, 5}, {128, 6}, {192, 7}}),
        Prefill(kZeros, 8, subject.Tokens(70, 5)),
        {kZeros, 9, kDecode, subject.Tokens(3, 6)}};
    const std::vector<Bytes> outputs = rig.Advance(runs);
    for (int i = 0; i < 3; ++i) {
      const Step& run = runs[i];
      EXPECT_TRUE(rig.Advance({Prefill(run.from, kCut, run.input)})[0] == outputs[i]) << i;
      EXPECT_TRUE(rig.Export(run.to) == rig.Export(kCut)) << i;
      for (const auto& [tokens, slot] : run.checkpoints) {
        rig.Advance({Prefill(run.from, kCut, subject.Slice(run.input, 0, tokens))});
        EXPECT_TRUE(rig.Export(slot) == rig.Export(kCut)) << i << ", " << tokens;
      }
    }
  });
}

// The whole prompt is long enough for the GPU to prepare its chunks ahead (LaunchPreparingAhead).
// The part after the checkpoint is not.
TEST_P(PrefillCheckpointTest, RunsThatResumeFromItHaveTheBitsOfTheWholePrompt) {
  constexpr int kShared = 6 * kChunkTokens;
  constexpr int kCheckpoint = 0;
  constexpr int kUncut = 1;
  ForEachLanguageModel([](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {.slots = 5});
    // What the slot held before must not matter, its journal included.
    rig.Advance({{kZeros, kCheckpoint, kDecode, subject.Tokens(1, 1)}});
    rig.Advance(
        {{kCheckpoint, kCheckpoint, kDecode, subject.Tokens(2, 2), Readout::kOutput, true}});
    const Bytes prompt = subject.Tokens(kShared + 70, 3);
    const Bytes whole = rig.Advance({Prefill(kZeros, kUncut, prompt, {{kShared, kCheckpoint}})})[0];
    const std::vector<float> checkpoint = rig.Export(kCheckpoint);

    const std::vector<Step> runs = {Prefill(kCheckpoint, 2, subject.Slice(prompt, kShared, 1)),
                                    Prefill(kCheckpoint, 3, subject.Slice(prompt, kShared, 70))};
    rig.Start(0, runs);
    rig.Fork(kCheckpoint, 4, 0, /*lane=*/1);
    const int64_t token_bytes = OutputSizeOf(subject.program(), Readout::kOutput).per_token;
    for (const Bytes& output : rig.Finish(0)) {
      EXPECT_TRUE(std::equal(output.begin(), output.end(), whole.begin() + kShared * token_bytes));
    }
    EXPECT_TRUE(rig.Export(3) == rig.Export(kUncut));
    EXPECT_TRUE(rig.Export(4) == checkpoint);
    EXPECT_TRUE(rig.Export(kCheckpoint) == checkpoint);
  });
}

// The slice is too long for a CUDA graph, which would run every stage.
TEST_P(PrefillCheckpointTest, ASliceThatOnlyStoresStateChangesNoBitOfWhatFollows) {
  constexpr int kShared = 2 * kChunkTokens;
  constexpr int kSlice = 9 * kChunkTokens;
  constexpr int kUncut = 0;
  constexpr int kSliced = 1;
  constexpr int kCheckpoint = 2;
  ForEachLanguageModel([](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(),
                   {.slots = 4, .batch_tokens = kSlice + 1, .slot_pages = 10});
    const Bytes prompt = subject.Tokens(kSlice + 1, 1);
    Step slice =
        Prefill(kZeros, kSliced, subject.Slice(prompt, 0, kSlice), {{kShared, kCheckpoint}});
    slice.readout = Readout::kNone;
    slice.state_only = true;
    rig.Advance({slice});
    rig.Advance({Prefill(kSliced, kSliced, subject.Slice(prompt, kSlice, 1)),
                 Prefill(kCheckpoint, 3, subject.Slice(prompt, kShared, kSlice + 1 - kShared))});

    rig.Advance({Prefill(kZeros, kUncut, prompt)});
    EXPECT_TRUE(rig.Export(kSliced) == rig.Export(kUncut));
    EXPECT_TRUE(rig.Export(3) == rig.Export(kUncut));
  });
}

}  // namespace
}  // namespace rondo::test
