// What the engine relies on when a back end runs a network. tests/model checks the CPU's results
// against transformers, and here the GPU's are checked against the CPU's.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backend/subject.h"

namespace rondo::test {
namespace {

class NetworkTest : public DeviceTest {};
RONDO_ON_EACH_DEVICE(NetworkTest);

// A batch of sessions of many lengths, which all start from zeros in round 0.
std::vector<Step> MixedBatch(const Subject& subject, int sessions, int round, bool with_prefill) {
  std::vector<Step> runs;
  for (int slot = 0; slot < sessions; ++slot) {
    const bool prefill = with_prefill && slot % 4 == 1;
    const int tokens = prefill ? 9 + 31 * slot % 150 : 1 + (slot + round) % 3 * (slot % 4);
    runs.push_back({.from = round == 0 ? kZeros : slot,
                    .to = slot,
                    .phase = prefill ? kPrefill : kDecode,
                    .input = subject.Tokens(tokens, 100 * round + slot),
                    .readout = subject.ReadoutOf(slot + round)});
  }
  return runs;
}

void ExpectGpuAgreesWithCpu(const Subject& subject, int sessions, int rounds) {
  const ProgramRig::Options options = {.slots = sessions + 3, .batch_tokens = 1024};
  ProgramRig gpu(Device::kCuda, subject.program(), options);
  ProgramRig cpu(Device::kCpu, subject.program(), options);
  for (int round = 0; round < rounds; ++round) {
    const std::vector<Step> runs = MixedBatch(subject, sessions, round, round % 2 == 0);
    const std::vector<Bytes> got = gpu.Advance(runs);
    const std::vector<Bytes> expected = cpu.Advance(runs);
    for (int i = 0; i < sessions; ++i) {
      ASSERT_TRUE(subject.IsClose(got[i], expected[i], runs[i].readout))
          << "round " << round << ", run " << i;
    }
  }
  for (int slot = 0; slot < sessions; ++slot) {
    ASSERT_TRUE(subject.IsClose(Widen(gpu.Export(slot)), Widen(cpu.Export(slot)))) << slot;
  }
}

class CudaNetworkTest : public GpuTest {};

TEST_F(CudaNetworkTest, AgreesWithTheCpu) {
  for (const bool same_bits : {false, true}) {
    ForEachNetwork(same_bits,
                   [](const Subject& subject) { ExpectGpuAgreesWithCpu(subject, 11, 5); });
  }
}

TEST_F(CudaNetworkTest, AgreesOnRowsWiderThanABlockHolds) {
  const CheckpointSpec spec = {.layers = 1,
                               .hidden_size = 1028,
                               .key_heads = 1,
                               .value_heads = 8,
                               .key_dim = 4,
                               .value_dim = 257};
  ExpectGpuAgreesWithCpu(Subject({spec}), 3, 2);
}

// A Mamba-2 whose chunk scan also runs its gated norm.
CheckpointSpec WithScanNorm(int heads, int value_dim) {
  return {.model_type = "mamba2",
          .dtype = DType::kBf16,
          .layers = 1,
          .hidden_size = heads * value_dim / 2,
          .key_heads = 1,
          .value_heads = heads,
          .key_dim = 128,
          .value_dim = value_dim};
}

// A network's recurrences are split in time only without `same_bits`.
TEST_F(CudaNetworkTest, AgreesOnALongPrefillWithoutSameBits) {
  for (const CheckpointSpec& spec :
       {Tuned({.model_type = "qwen3_5_text", .dtype = DType::kBf16, .layers = 3}),
        WithScanNorm(4, 64)}) {
    const Subject subject({spec}, false);
    const ProgramRig::Options options = {.slots = 2, .batch_tokens = 2400, .slot_pages = 40};
    ProgramRig gpu(Device::kCuda, subject.program(), options);
    ProgramRig cpu(Device::kCpu, subject.program(), options);
    const Step prefill = {kZeros, 0, kPrefill, subject.Tokens(2300, 1)};
    const Step decode = {kZeros, 1, kDecode, subject.Tokens(2, 2)};
    for (const std::vector<Step>& runs : {std::vector{prefill}, std::vector{prefill, decode}}) {
      const std::vector<Bytes> got = gpu.Advance(runs);
      const std::vector<Bytes> expected = cpu.Advance(runs);
      for (int run = 0; run < std::ssize(runs); ++run) {
        SCOPED_TRACE(absl::StrCat(spec.model_type, ", run ", run, " of ", runs.size()));
        EXPECT_TRUE(subject.IsClose(got[run], expected[run], Readout::kOutput));
        EXPECT_TRUE(subject.IsClose(Widen(gpu.Export(run)), Widen(cpu.Export(run))));
      }
    }
  }
}

// The longer prefills wrap round the scan's ring of stages, and the decode moves all their rows.
TEST_F(CudaNetworkTest, AScanNormHasTheSameBitsAloneAndInABatch) {
  for (const CheckpointSpec& spec : {WithScanNorm(6, 64), WithScanNorm(3, 128)}) {
    const Subject subject({spec});
    const ProgramRig::Options options = {.slots = 5, .batch_tokens = 1024};
    ProgramRig gpu(Device::kCuda, subject.program(), options);
    ProgramRig cpu(Device::kCpu, subject.program(), options);
    std::vector<Step> runs;
    for (const int tokens : {3, 9, 64, 321, 582}) {
      runs.push_back(
          {kZeros, static_cast<int>(runs.size()), PhaseOf(tokens), subject.Tokens(tokens, tokens)});
    }
    const std::vector<Bytes> together = gpu.Advance(runs);
    const std::vector<Bytes> expected = cpu.Advance(runs);
    for (size_t i = 0; i < runs.size(); ++i) {
      SCOPED_TRACE(absl::StrCat("V = ", spec.value_dim, ", run ", i));
      EXPECT_TRUE(subject.IsClose(together[i], expected[i], Readout::kOutput));
      EXPECT_TRUE(gpu.Advance({runs[i]})[0] == together[i]);
    }
  }
}

TEST_F(CudaNetworkTest, PredictsMoreTokensThanTheHeadTakesAtOnce) {
  const Subject subject({{.vocabulary_size = 5003}});
  const Step run = {.from = kZeros,
                    .to = 0,
                    .phase = kPrefill,
                    .input = subject.Tokens(500, 1),
                    .readout = Readout::kLogProbabilities};
  EXPECT_TRUE(subject.IsClose(ProgramRig(Device::kCuda, subject.program(), {}).Advance({run})[0],
                              ProgramRig(Device::kCpu, subject.program(), {}).Advance({run})[0],
                              run.readout));
}

TEST_P(NetworkTest, SeveralAppendsAgreeWithOne) {
  ForEachNetwork(false, [](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {});
    const Bytes tokens = subject.Tokens(90, 1);
    for (const Readout readout : {subject.ReadoutOf(0), subject.ReadoutOf(1)}) {
      const Bytes whole = rig.Advance({{kZeros, 0, kPrefill, tokens, readout}})[0];
      Bytes pieces;
      int first = 0;
      for (const int count : {1, 2, 0, 65, 1, 8, 13}) {
        Extend(pieces, rig.Advance({{first == 0 ? kZeros : 1, 1, PhaseOf(count),
                                     subject.Slice(tokens, first, count), readout}})[0]);
        first += count;
      }
      EXPECT_TRUE(subject.IsClose(pieces, whole, readout));
      EXPECT_TRUE(subject.IsClose(Widen(rig.Export(1)), Widen(rig.Export(0))));
    }
  });
}

TEST_P(NetworkTest, WithSameBitsOtherRunsInTheBatchChangeNothing) {
  constexpr int kSessions = 19;
  ForEachNetwork(true, [](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {.slots = 2 * kSessions, .batch_tokens = 1024});
    // The last round's prefills follow decodes, and so start from a journal.
    for (int round = 0; round < 3; ++round) {
      const std::vector<Step> runs = MixedBatch(subject, kSessions, round, round != 1);
      const std::vector<Bytes> together = rig.Advance(runs);
      for (int i = 0; i < kSessions; ++i) {
        Step alone = runs[i];
        alone.to += kSessions;
        if (round > 0) alone.from = alone.to;
        ASSERT_TRUE(rig.Advance({alone})[0] == together[i]) << "round " << round << ", run " << i;
      }
    }
    for (int i = 0; i < kSessions; ++i) {
      ASSERT_TRUE(rig.Export(i) == rig.Export(kSessions + i)) << "session " << i;
    }
  });
}

TEST_P(NetworkTest, WithSameBitsSlicesChangeNothing) {
  ForEachNetwork(true, [](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {});
    const Bytes tokens = subject.Tokens(2 * kChunkTokens + 1, 1);
    const Bytes whole = rig.Advance({{kZeros, 0, kPrefill, tokens}})[0];
    Bytes sliced = rig.Advance({{kZeros, 1, kPrefill, subject.Slice(tokens, 0, kChunkTokens)}})[0];
    Extend(sliced,
           rig.Advance({{1, 1, kPrefill, subject.Slice(tokens, kChunkTokens, kChunkTokens)}})[0]);
    Extend(sliced,
           rig.Advance({{1, 1, kPrefill, subject.Slice(tokens, int64_t{2} * kChunkTokens, 1)}})[0]);
    EXPECT_TRUE(sliced == whole);
    EXPECT_TRUE(rig.Export(1) == rig.Export(0));
  });
}

// On a GPU, the second batch's three sessions are padded to the CUDA graph for four. The padding
// row is the one that the fourth session had in the first batch.
TEST_P(NetworkTest, ASessionLeftOutOfABatchKeepsItsState) {
  ForEachNetwork(false, [](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {});
    std::vector<Step> runs;
    for (const int slot : {1, 2, 3, 0})
      runs.push_back({kZeros, slot, kDecode, subject.Tokens(1, slot)});
    rig.Advance(runs);
    const std::vector<float> before = rig.Export(0);
    runs.pop_back();
    for (Step& run : runs) run.from = run.to;
    rig.Advance(runs);
    EXPECT_TRUE(rig.Export(0) == before);
  });
}

TEST_P(NetworkTest, NanStaysInItsOwnSession) {
  ForEachNetwork(true, [](const Subject& subject) {
    ProgramRig rig(GetParam(), subject.program(), {});
    rig.Advance({{kZeros, 0, kPrefill, subject.Tokens(20, 3)}});
    const std::vector poison(rig.Export(0).size(), std::numeric_limits<float>::quiet_NaN());
    for (const int count : {3, 70}) {
      rig.Import(0, poison);
      rig.Import(1, poison);
      const Step mine = {kZeros, 1, PhaseOf(count), subject.Tokens(count, 1)};
      const Bytes beside = rig.Advance({mine, {0, 0, mine.phase, subject.Tokens(count, 2)}})[0];
      // Equal bytes alone would pass if the NaN had reached both runs.
      EXPECT_TRUE(std::ranges::all_of(Widen(subject.network().dtype, beside),
                                      [](double value) { return std::isfinite(value); }));
      EXPECT_TRUE(beside == rig.Advance({{kZeros, 2, mine.phase, mine.input}})[0]);
    }
  });
}

// One session drafts and rewinds, and changes slots by a prefill, a fork, and an export and import.
// Its twin gets only the tokens that were kept.
TEST_P(NetworkTest, DraftsRewindTheWholeStateAcrossChangesOfSlot) {
  ForEachNetwork(true, [](const Subject& subject) {
    constexpr int kTwin = 2;
    ProgramRig rig(GetParam(), subject.program(), {});
    rig.Advance({{kZeros, 0, kDecode, {}}, {kZeros, kTwin, kDecode, {}}});
    std::mt19937 random(1);
    int slot = 0;
    int rewind = 0;
    for (int step = 0; step < 24; ++step) {
      SCOPED_TRACE(step);
      const bool draft = step % 6 != 5;
      const int count = draft ? 1 + random() % kMaxDecodeTokens : 10;
      const Step run = {slot,
                        draft ? slot : 1 - slot,
                        PhaseOf(count),
                        subject.Tokens(count, step),
                        subject.ReadoutOf(step % 2),
                        draft,
                        rewind};
      const Bytes output = rig.Advance({run})[0];
      slot = run.to;
      rewind = draft ? random() % (count + 1) : 0;
      const int kept = count - rewind;
      const Bytes expected = rig.Advance(
          {{kTwin, kTwin, run.phase, subject.Slice(run.input, 0, kept), run.readout}})[0];
      ASSERT_TRUE(std::equal(expected.begin(), expected.end(), output.begin()));

      if (step % 6 == 1) {
        rig.Fork(slot, 1 - slot, std::exchange(rewind, 0));
        slot = 1 - slot;
      } else if (step % 6 == 3) {
        rig.Import(1 - slot, rig.Export(slot, 0, count), count);
        slot = 1 - slot;
      }
      ASSERT_TRUE(rig.Export(slot, rewind) == rig.Export(kTwin));
    }
  });
}

}  // namespace
}  // namespace rondo::test
