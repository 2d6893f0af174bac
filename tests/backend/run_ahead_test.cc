// Batches that the GPU feeds with the tokens that the previous batch draws.
#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backend/subject.h"

namespace rondo::test {
namespace {

class CudaRunAheadTest : public GpuTest {};

Step StepOf(int slot, Bytes token, int follows = 0) {
  return {.from = slot,
          .to = slot,
          .phase = kDecode,
          .input = std::move(token),
          .draws = {.count = 1, .sampling = {.temperature = 1}, .seed = 7U + slot},
          .follows = follows};
}

Bytes TokenOf(const Bytes& draw) { return {draw.begin(), draw.begin() + sizeof(int32_t)}; }

// The steps cross a page's end and several write-backs, and the first session leaves on the way.
TEST_F(CudaRunAheadTest, HasTheBitsOfStepsThatWaitForTheirTokens) {
  constexpr int kSessions = 3;
  constexpr int kSteps = 2 * kJournalSteps + 3;
  const auto first_at = [](int step) { return step < kSteps / 2 ? 0 : 1; };
  ForEachLanguageModel([&](const Subject& subject) {
    ProgramRig waiting(Device::kCuda, subject.program(), {});
    ProgramRig ahead(Device::kCuda, subject.program(), {});
    std::vector<Bytes> tokens;
    for (int slot = 0; slot < kSessions; ++slot) {
      const Step prompt = {kZeros, slot, kPrefill, subject.Tokens(kPageTokens - 2 - slot, slot)};
      waiting.Advance({prompt});
      ahead.Advance({prompt});
      tokens.push_back(subject.Tokens(1, slot));
    }
    const auto steps_at = [&](int step, const auto& token_of) {
      std::vector<Step> runs;
      for (int slot = first_at(step); slot < kSessions; ++slot) {
        runs.push_back(StepOf(slot, token_of(slot), slot - first_at(step - 1)));
      }
      return runs;
    };
    const auto known = [&](int slot) { return tokens[slot]; };
    const auto unknown = [](int) { return Bytes(sizeof(int32_t)); };

    ahead.Start(0, steps_at(0, known));
    for (int step = 0; step < kSteps; ++step) {
      if (step + 1 < kSteps) ahead.Start(1 - step % 2, steps_at(step + 1, unknown), step % 2);
      const std::vector<Bytes> draws = waiting.Advance(steps_at(step, known));
      ASSERT_TRUE(ahead.Finish(step % 2) == draws) << step;
      std::ranges::transform(draws, tokens.begin() + first_at(step), TokenOf);
    }
    for (int slot = 0; slot < kSessions; ++slot) {
      EXPECT_TRUE(ahead.Export(slot) == waiting.Export(slot)) << slot;
    }
  });
}

// Logits that overflow leave the state finite. Each round fails at another point of the journal's
// cycle.
TEST_F(CudaRunAheadTest, AFailedDrawLeavesTheStateAsItWas) {
  ForEachLanguageModel([](const Subject& subject) {
    auto overflowing = std::make_shared<Network>(subject.network());
    overflowing->vocabulary->logit_scale = INFINITY;
    ProgramRig waiting(Device::kCuda, overflowing, {});
    ProgramRig ahead(Device::kCuda, overflowing, {});
    const Step prompt = {kZeros, 0, kPrefill, subject.Tokens(20, 1)};
    waiting.Advance({prompt});
    ahead.Advance({prompt});
    for (int round = 0; round <= kJournalSteps; ++round) {
      const Step step = StepOf(0, subject.Tokens(1, round));
      waiting.Advance({step});
      ahead.Start(0, {step});
      ahead.Start(1, {step}, /*after_lane=*/0);
      ASSERT_EQ(As<ScoredToken>(ahead.Finish(0)[0])[0].token.id, kNoToken);
      ahead.Finish(1);
      ahead.ForgetLastToken(0);
      ASSERT_TRUE(ahead.Export(0) == waiting.Export(0)) << round;
    }
  });
}

}  // namespace
}  // namespace rondo::test
