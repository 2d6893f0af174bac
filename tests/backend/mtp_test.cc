// Drafts whose tokens an MTP head guesses. tests/model/test_mtp.py shows that the guesses are good.
#include <algorithm>
#include <random>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backend/subject.h"

namespace rondo::test {
namespace {

CheckpointSpec WithHead(DType dtype) {
  return {.model_type = "qwen3_5_text", .dtype = dtype, .attention_dim = 64, .mtp = true};
}

Step Guessing(int slot, Bytes first, int guesses, int rewind = 0) {
  return {.from = slot,
          .to = slot,
          .phase = kDecode,
          .input = std::move(first),
          .draft = true,
          .rewind = rewind,
          .draws = {.count = guesses + 1, .sampling = {.temperature = 1, .presence_penalty = 9}},
          .head_guesses = guesses};
}

Bytes GuessesIn(const Bytes& output, const Step& run) {
  const std::span guesses = std::span(output).subspan(run.draws.count * sizeof(ScoredToken));
  return {guesses.begin(), guesses.end()};
}

class MtpTest : public DeviceTest {};
RONDO_ON_EACH_DEVICE(MtpTest);

// The twin has speculation off, and gets the head's guesses as its input. Every fourth step, the
// two swap states.
TEST_P(MtpTest, AGuessedDraftHasTheBitsOfAGivenOneWithoutTheHead) {
  for (const DType dtype : {DType::kFp32, DType::kBf16}) {
    const Subject subject({WithHead(dtype)});
    const Subject without({.spec = WithHead(dtype), .speculation = false});
    ASSERT_EQ(without.network().mtp, nullptr);
    ProgramRig rig(GetParam(), subject.program(), {});
    ProgramRig twin(GetParam(), without.program(), {});
    for (ProgramRig* each : {&rig, &twin})
      each->Advance({{kZeros, 0, kPrefill, subject.Tokens(55, 1)}});

    std::mt19937 random(1);
    int rewind = 0;
    for (int step = 0; step < 12; ++step) {
      SCOPED_TRACE(step);
      const int guesses = 1 + step % (kMaxDecodeTokens - 1);
      const Step run = Guessing(0, subject.Tokens(1, step), guesses, rewind);
      const Bytes output = rig.Advance({run})[0];
      Step given = run;
      given.head_guesses = 0;
      Extend(given.input, GuessesIn(output, run));
      const Bytes expected = twin.Advance({given})[0];
      ASSERT_TRUE(std::equal(expected.begin(), expected.end(), output.begin()));

      rewind = static_cast<int>(random() % (guesses + 1));
      const std::vector<float> state = twin.Export(0, rewind);
      ASSERT_TRUE(rig.Export(0, rewind) == state);
      if (step % 4 != 3) continue;
      twin.Import(0, rig.Export(0, std::exchange(rewind, 0)));
      rig.Import(0, state);
    }
  }
}

// The guesses of several sessions over three steps. If `together`, they share each batch with one
// another and with two runs that do not guess. Otherwise each runs alone.
std::vector<int32_t> AllGuesses(Device device, const Subject& subject, bool together) {
  constexpr int kSessions = 9;
  ProgramRig rig(device, subject.program(), {.slots = kSessions + 2});
  for (int slot = 0; slot < kSessions; ++slot) {
    rig.Advance({{kZeros, slot, kPrefill, subject.Tokens(15 * slot + 2, slot)}});
  }
  Bytes all;
  for (int round = 0; round < 3; ++round) {
    std::vector<Step> runs;
    runs.reserve(kSessions + 2);
    for (int slot = 0; slot < kSessions; ++slot) {
      const int guesses = 1 + slot % 3;
      runs.push_back(
          Guessing(slot, subject.Tokens(1, 10 * slot + round), guesses, round > 0 ? guesses : 0));
    }
    runs.push_back({kZeros, kSessions, kDecode, subject.Tokens(2, 1)});
    runs.push_back({kZeros, kSessions + 1, PhaseOf(round == 1 ? 70 : 1),
                    subject.Tokens(round == 1 ? 70 : 1, 1)});
    const std::vector<Bytes> outputs = together ? rig.Advance(runs) : std::vector<Bytes>();
    for (int i = 0; i < kSessions; ++i) {
      Extend(all, GuessesIn(together ? outputs[i] : rig.Advance({runs[i]})[0], runs[i]));
    }
  }
  return As<int32_t>(all);
}

TEST_P(MtpTest, ABatchGuessesAsLoneSessionsDoOnTheCpu) {
  for (const DType dtype : {DType::kFp32, DType::kBf16}) {
    const Subject subject({WithHead(dtype)});
    const std::vector<int32_t> got = AllGuesses(GetParam(), subject, /*together=*/true);
    const std::vector<int32_t> expected = AllGuesses(Device::kCpu, subject, /*together=*/false);
    size_t same = 0;
    for (size_t i = 0; i < got.size(); ++i) same += got[i] == expected[i] ? 1 : 0;
    // In 16 bits, a near tie between two tokens can go either way.
    EXPECT_GE(same, dtype == DType::kFp32 ? got.size() : got.size() * 4 / 5);
    EXPECT_GT(std::set(got.begin(), got.end()).size(), got.size() / 4)
        << "the guesses vary too little for the comparison to mean anything";
  }
}

}  // namespace
}  // namespace rondo::test
