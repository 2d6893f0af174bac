// Layers with a sliding window, whose keys and values go round a ring in the slot. Every session
// here goes round it several times.
#include <algorithm>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backend/subject.h"

namespace rondo::test {
namespace {

class WindowRingTest : public DeviceTest {};
RONDO_ON_EACH_DEVICE(WindowRingTest);

constexpr ProgramRig::Options kLargeRig = {.slots = 6, .batch_tokens = 1024, .slot_pages = 16};

// Qwen3 has full attention in its first layer. Two windows are whole pages, and two are one token
// more than whole pages.
template <typename Check>
void ForEachWindow(Check check) {
  for (const CheckpointSpec& spec : std::vector<CheckpointSpec>{
           {.model_type = "qwen3", .layers = 3, .window = 65},
           {.model_type = "qwen3", .dtype = DType::kFp16, .attention_dim = 48, .window = 1},
           {.model_type = "qwen3", .dtype = DType::kBf16, .attention_dim = 64, .window = 64},
           {.model_type = "echo", .dtype = DType::kBf16, .attention_heads = 1, .window = 128}}) {
    SCOPED_TRACE(absl::StrCat(spec.model_type, " with a window of ", spec.window));
    check(Subject({spec}));
  }
}

// Leaves NaN all through a slot's ring.
void Poison(const Subject& subject, ProgramRig& rig, int slot) {
  rig.Advance({{kZeros, slot, kPrefill, subject.Tokens(1, 0)}});
  rig.Import(slot, std::vector(rig.Export(slot).size(), std::numeric_limits<float>::quiet_NaN()));
  for (int i = 0; i < 4; ++i) rig.Advance({{slot, slot, kPrefill, subject.Tokens(kPageTokens, 0)}});
}

TEST(WindowRingLayoutTest, OnlyLayersWithoutAWindowHavePages) {
  const auto layout = [](int layers, int window) {
    return StateLayout(
        Subject({{.model_type = "qwen3", .layers = layers, .window = window}}).program());
  };
  const int64_t of_layer = layout(1, 0).page_bytes();
  ASSERT_GT(of_layer, 0);
  EXPECT_EQ(layout(3, 0).page_bytes(), 3 * of_layer);
  EXPECT_EQ(layout(3, 128).page_bytes(), of_layer);
  // The ring has two pages for the window and two for the tail, each for two layers.
  EXPECT_EQ(layout(3, 128).slot_bytes(), layout(3, 0).slot_bytes() + (2 + 2) * (2 * of_layer));
}

// The reference is one run of all the tokens. It overwrites no page, so it does not depend on the
// ring wrapping round correctly.
TEST_P(WindowRingTest, RunsOfAnyLengthBetweenAnySlotsAgreeWithOneRun) {
  ForEachWindow([](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), kLargeRig);
    ProgramRig cpu(Device::kCpu, subject.program(), kLargeRig);
    for (const int slot : {0, 1}) Poison(subject, rig, slot);
    const Bytes tokens = subject.Tokens(1000, 1);
    const Bytes whole = cpu.Advance({{kZeros, 0, kPrefill, tokens}})[0];

    Bytes pieces;
    int first = 0;
    int slot = kZeros;
    for (const int count : {3, 60, 2, 190, 0, 8, 57, 321, 1, 9, 64, 130, 8, 147}) {
      const int from = std::exchange(slot, count % 3 == 0 ? (slot + 1) % 2 : slot);
      Extend(pieces,
             rig.Advance({{from, slot, PhaseOf(count), subject.Slice(tokens, first, count)}})[0]);
      first += count;
    }
    EXPECT_TRUE(subject.IsClose(pieces, whole, Readout::kOutput));
    EXPECT_TRUE(subject.IsClose(Widen(rig.Export(slot)), Widen(cpu.Export(0))));
  });
}

TEST_P(WindowRingTest, SlicesOtherRunsAndCheckpointsChangeNoBit) {
  constexpr int kWhole = 0;
  constexpr int kSliced = 1;
  constexpr int kCheckpoint = 2;
  constexpr int kOther = 3;
  ForEachWindow([](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), kLargeRig);
    for (const int slot : {kSliced, kCheckpoint}) Poison(subject, rig, slot);
    const Bytes tokens = subject.Tokens(900, 1);
    const Step all = {.from = kZeros,
                      .to = kWhole,
                      .phase = kPrefill,
                      .input = tokens,
                      .checkpoints = {{448, kCheckpoint}}};
    const Bytes whole = rig.Advance({all})[0];

    // The batches are full, and both of their runs need scratch pages.
    const auto slice = [&](int from, int first, int count) {
      return rig.Advance(
          {{kZeros, kOther, kPrefill, subject.Tokens(kLargeRig.batch_tokens - count, 2)},
           {from, kSliced, kPrefill, subject.Slice(tokens, first, count)}})[1];
    };
    Bytes sliced = slice(kZeros, 0, 448);
    EXPECT_TRUE(rig.Export(kSliced) == rig.Export(kCheckpoint));
    const Bytes rest = slice(kSliced, 448, 452);
    Extend(sliced, rest);
    EXPECT_TRUE(sliced == whole);
    EXPECT_TRUE(rig.Export(kSliced) == rig.Export(kWhole));

    const std::vector<float> checkpoint = rig.Export(kCheckpoint);
    EXPECT_TRUE(slice(kCheckpoint, 448, 452) == rest);
    EXPECT_TRUE(rig.Export(kCheckpoint) == checkpoint) << "a run leaves its read slot alone";
  });
}

// The twin gets only the tokens that were kept, and stays in its slot.
TEST_P(WindowRingTest, DraftsAreTakenBackAfterAForkOrAnOffload) {
  constexpr int kTwin = 2;
  ForEachWindow([](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), kLargeRig);
    Poison(subject, rig, 1);
    const Bytes history = subject.Tokens(240, 1);
    rig.Advance({{kZeros, 0, kPrefill, history}, {kZeros, kTwin, kPrefill, history}});
    std::mt19937 random(1);
    int slot = 0;
    int rewind = 0;
    for (int step = 0; step < 70; ++step) {
      const Step run = {
          slot, slot,  kDecode, subject.Tokens(kMaxDecodeTokens, step), Readout::kOutput,
          true, rewind};
      const Bytes output = rig.Advance({run})[0];
      rewind = random() % kMaxDecodeTokens;
      const Bytes kept = subject.Slice(run.input, 0, kMaxDecodeTokens - rewind);
      const Bytes expected = rig.Advance({{kTwin, kTwin, kDecode, kept}})[0];
      ASSERT_TRUE(std::equal(expected.begin(), expected.end(), output.begin())) << step;

      if (step % 5 == 1) {
        rig.Import(1 - slot, rig.Export(slot, 0, kMaxDecodeTokens), kMaxDecodeTokens);
        slot = 1 - slot;
      } else if (step % 5 == 3) {
        rig.Fork(slot, 1 - slot, std::exchange(rewind, 0));
        slot = 1 - slot;
      }
    }
    EXPECT_TRUE(rig.Export(slot, rewind) == rig.Export(kTwin));
  });
}

}  // namespace
}  // namespace rondo::test
