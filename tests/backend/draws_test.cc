// A language model's draws and log-probabilities on each device, against a reference in float64.
#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <limits>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "gmock/gmock.h"
#include "kernels/round_up.h"
#include "tests/backend/draws_reference.h"
#include "tests/backend/subject.h"

namespace rondo::test {
namespace {

using Ids = std::vector<int32_t>;
using Row = std::vector<float>;

constexpr int kRows = kColumnAlignment;
// On Hopper, only a 16-bit head summarises its own logits.
constexpr DType kHeadTypes[] = {DType::kFp32, DType::kBf16};

// A model whose logits are given: after token t they are `rows[t % rows.size()]`, times `scale`.
Program WithLogits(const std::vector<Row>& rows, float scale = 1, DType dtype = DType::kFp32) {
  const int64_t size = std::ssize(rows[0]);
  const auto weights = std::make_shared<Row>(2 * size * kRows);
  for (int64_t id = 0; id < size; ++id) {
    (*weights)[id * kRows + id % std::ssize(rows)] = 1;
    for (size_t i = 0; i < rows.size(); ++i) (*weights)[(size + id) * kRows + i] = rows[i][id];
  }
  const auto matrix = [&](int64_t first) {
    const auto* data = reinterpret_cast<const std::byte*>(&(*weights)[first * kRows]);
    return Matrix{.columns = kRows, .blocks = {{.rows = size, .data = data}}};
  };
  return std::make_shared<Network>(Network{
      .dtype = dtype,
      .same_bits = true,
      .width = kRows,
      .output = {0, kRows},
      .stages = {Normalize{.out = {0, kRows}}},
      .vocabulary = Vocabulary{.embedding = matrix(0), .head = matrix(size), .logit_scale = scale},
      .files = weights});
}

// Flat, peaked, full of ties, and all negative.
std::vector<Row> VariedLogits(int size, DType dtype = DType::kFp32) {
  std::mt19937 random(size);
  std::normal_distribution<float> normal;
  std::vector<Row> rows(4);
  for (int id = 0; id < size; ++id) {
    rows[0].push_back(normal(random));
    rows[1].push_back(4 * normal(random));
    rows[2].push_back(std::round(2 * normal(random)));
    rows[3].push_back(2 * normal(random) - 20);
  }
  for (Row& row : rows) {
    for (float& logit : row) {
      std::byte rounded[sizeof(float)];
      StoreElement(dtype, logit, rounded, 0);
      logit = LoadElement(dtype, rounded, 0);
    }
  }
  return rows;
}

Bytes InputOf(const Ids& ids) {
  const std::span bytes = std::as_bytes(std::span(ids));
  return {bytes.begin(), bytes.end()};
}

// A draft from zeros, with a draw after each token.
Step DraftOf(int slot, const Ids& ids, Draws draws) {
  draws.count = static_cast<int32_t>(ids.size());
  return {.from = kZeros,
          .to = slot,
          .phase = kDecode,
          .input = InputOf(ids),
          .draft = true,
          .draws = draws};
}

class GivenMasks final : public TokenMasks {
 public:
  std::span<const uint32_t> Wait(int draw) override {
    if (ready.valid()) ready.wait();
    return masks[draw];
  }

  std::vector<std::vector<uint32_t>> masks;
  std::shared_future<void> ready;
};

// A draft with random sampling settings, penalties, biases, bans and masks. Its penalties, biases
// and bans are for `likely` tokens, so that they change what is drawn.
struct RandomDraft {
  RandomDraft(std::span<const int32_t> likely, int vocabulary, std::mt19937& random) {
    const auto pick = [&](std::initializer_list<float> values) {
      return values.begin()[random() % values.size()];
    };
    draws = {.sampling = {.temperature = pick({0, 1e-30F, 0.6F, 1, 1, 3}),
                          .top_k = static_cast<int32_t>(pick({0, 0, 0, 1, 20, 20, 1500, 1e9})),
                          .top_p = pick({1, 1, 0.95F, 0.47F, 1e-9F}),
                          .min_p = pick({0, 0, 0, 0.05F, 1})},
             .seed = random(),
             .top_tokens = static_cast<int32_t>(pick({0, 1, kMaxTopTokens}))};
    ids.resize(1 + random() % 4);
    for (int32_t& id : ids) id = likely[random() % likely.size()];
    for (const int32_t id : likely) {
      if (random() % 2 == 0) seen.push_back({id, static_cast<int32_t>(random() % 3)});
      if (random() % 2 == 0) biases.push_back({id, pick({-100, -1, 0.5, 3})});
      if (random() % 2 == 0) banned.push_back(id);
    }
    if (random() % 2 == 0) {
      draws.sampling.presence_penalty = pick({0, 1.5, -2});
      draws.sampling.frequency_penalty = pick({0, 0.25, -1});
      draws.sampling.repetition_penalty = pick({2, 0.5});
      draws.seen = seen;
    }
    if (random() % 3 == 0) draws.biases = biases;
    draws.banned = banned;
    draws.banned_draws = static_cast<int32_t>(pick({0, 0, 1, 2}));
    if (random() % 3 != 0) return;
    masks.masks.assign(ids.size(), std::vector<uint32_t>(CeilDiv(vocabulary, 32)));
    for (std::vector<uint32_t>& mask : masks.masks) {
      for (uint32_t& word : mask) word = random() % 4 == 0 ? random() : 0;
    }
    draws.masks = &masks;
  }

  Ids ids;
  std::vector<SeenToken> seen;
  std::vector<LogitBias> biases;
  Ids banned;
  GivenMasks masks;
  Draws draws;
};

Ids LikeliestOf(const std::vector<Row>& rows) {
  std::set<int32_t> likely;
  for (const Row& row : rows) {
    const Ids ranked = Ranked(LogProbabilitiesOf(row));
    likely.insert(ranked.begin(), ranked.begin() + 2);
  }
  return {likely.begin(), likely.end()};
}

void ExpectScores(const ScoredToken& scored, int top_tokens, const Row& logits) {
  const std::vector<double> expected = LogProbabilitiesOf(logits);
  if (scored.token.id != kNoToken) {
    EXPECT_NEAR(scored.token.log_probability, expected[scored.token.id], 1e-5);
  }
  if (top_tokens == 0) return;
  Ids ranked = Ranked(expected);
  ranked.resize(top_tokens, kNoToken);
  for (int rank = 0; rank < top_tokens; ++rank) {
    ASSERT_EQ(scored.top[rank].id, ranked[rank]);
    if (ranked[rank] == kNoToken) continue;
    EXPECT_NEAR(scored.top[rank].log_probability, expected[ranked[rank]], 1e-5);
  }
}

void ExpectDrawn(int32_t id, std::span<const double> chances, float uniform) {
  constexpr double kSlack = 2e-5;  // For rounding, which may move top_p's cut by a rare token.
  ASSERT_EQ(id == kNoToken, std::ranges::max(chances) == 0);
  if (id == kNoToken) return;
  const double before = std::accumulate(chances.begin(), chances.begin() + id, 0.0);
  EXPECT_GT(chances[id], 0) << id;
  EXPECT_GE(uniform, before - kSlack) << id;
  EXPECT_LE(uniform, before + chances[id] + kSlack) << id;
}

class DrawsTest : public DeviceTest {
 protected:
  static void ExpectAgreement(int vocabulary, int sessions, DType dtype) {
    SCOPED_TRACE(NameOf(dtype));
    const std::vector<Row> rows = VariedLogits(vocabulary, dtype);
    const Ids likely = LikeliestOf(rows);
    ProgramRig rig(GetParam(), WithLogits(rows, 1, dtype),
                   {.slots = sessions, .batch_tokens = 4 * sessions});
    std::mt19937 random(1);
    std::deque<RandomDraft> drafts;
    std::vector<Step> runs;
    for (int slot = 0; slot < sessions; ++slot) {
      const RandomDraft& draft = drafts.emplace_back(likely, vocabulary, random);
      runs.push_back(DraftOf(slot, draft.ids, draft.draws));
    }
    const std::vector<Bytes> outputs = rig.Advance(runs);
    for (int slot = 0; slot < sessions; ++slot) {
      const RandomDraft& draft = drafts[slot];
      for (int i = 0; i < std::ssize(draft.ids); ++i) {
        SCOPED_TRACE(absl::StrCat("vocabulary ", vocabulary, ", run ", slot, ", draw ", i));
        const ScoredToken scored = As<ScoredToken>(outputs[slot])[i];
        const Row& logits = rows[draft.ids[i] % rows.size()];
        ExpectDrawn(scored.token.id,
                    ChancesOf(logits, draft.draws, std::span(draft.ids).subspan(1, i)),
                    UniformAt(draft.draws.seed, i + 1));
        ExpectScores(scored, draft.draws.top_tokens, logits);
      }
    }
  }

  // The distinct tokens that 100 seeds draw from these logits.
  static std::set<int32_t> Outcomes(const Row& logits, Draws draws) {
    constexpr int kSeeds = 100;
    ProgramRig rig(GetParam(), WithLogits({logits}), {.slots = kSeeds});
    std::vector<Step> runs;
    for (draws.seed = 0; draws.seed < kSeeds; ++draws.seed) {
      runs.push_back(DraftOf(static_cast<int>(draws.seed), {0}, draws));
    }
    std::set<int32_t> ids;
    for (const Bytes& output : rig.Advance(runs)) ids.insert(As<ScoredToken>(output)[0].token.id);
    return ids;
  }
};
RONDO_ON_EACH_DEVICE(DrawsTest);

TEST_P(DrawsTest, AgreeWithTheReference) {
  for (const DType dtype : kHeadTypes) {
    ExpectAgreement(13, 200, dtype);
    ExpectAgreement(2051, 200, dtype);
  }
}

TEST_P(DrawsTest, AgreeWithTheReferenceOnAVocabularyLikeQwens) {
  for (const DType dtype : kHeadTypes) {
    ExpectAgreement(248'321, GetParam() == Device::kCuda ? 24 : 1, dtype);
  }
}

// The head does not store the logits of a plain greedy draw, but does for one with `top_tokens`.
TEST_P(DrawsTest, AGreedyDrawHasTheSameBitsWhetherOrNotItsLogitsAreStored) {
  const std::vector<Row> rows = VariedLogits(30'001, DType::kBf16);
  ProgramRig rig(GetParam(), WithLogits(rows, 1, DType::kBf16), {.slots = 40});
  const Ids ids = {0, 1, 2, 3};
  const std::vector alone = As<ScoredToken>(rig.Advance({DraftOf(0, ids, {})})[0]);
  for (const int32_t id : ids) {
    EXPECT_EQ(alone[id].token.id, Ranked(LogProbabilitiesOf(rows[id]))[0]);
    ExpectScores(alone[id], 0, rows[id]);
  }

  for (const int sessions : {2, 7, 15, 40}) {
    std::vector<Step> runs(sessions);
    for (int slot = 0; slot < sessions; ++slot)
      runs[slot] = DraftOf(slot, ids, {.top_tokens = slot % 2});
    for (const Bytes& output : rig.Advance(runs)) {
      for (const int32_t id : ids) {
        const SampledToken token = As<ScoredToken>(output)[id].token;
        EXPECT_EQ(token.id, alone[id].token.id);
        EXPECT_EQ(token.log_probability, alone[id].token.log_probability);
      }
    }
  }
}

TEST_P(DrawsTest, TopPCutsThroughTiesAndTopKDoesNot) {
  using testing::ElementsAre;
  const Row logits = {0, 0, std::log(2.0F), 0};  // 0.2, 0.2, 0.4 and 0.2.
  EXPECT_THAT(Outcomes(logits, {.sampling = {.temperature = 1, .top_p = 0.5}}), ElementsAre(0, 2));
  EXPECT_THAT(Outcomes(logits, {.sampling = {.temperature = 1, .top_k = 2}}),
              ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(Outcomes(Row(5000), {.sampling = {.temperature = 1, .top_p = 5e-4}}),
              ElementsAre(0, 1, 2));
}

TEST_P(DrawsTest, RulesThatOverflowStillDrawAnAllowedToken) {
  const SeenToken seen[] = {{0, 1}, {1, 1}};
  const Ids banned = {2, 2};
  for (const float penalty : {1e-38F, 3e38F}) {
    const Draws draws = {
        .sampling = {.temperature = 1, .top_p = 0.9F, .repetition_penalty = penalty},
        .seen = seen,
        .banned = banned,
        .banned_draws = 1};
    const float logit = penalty < 1 ? 50 : -50;
    EXPECT_THAT(Outcomes({logit, logit, 0}, draws), testing::ElementsAre(0, 1));
  }
}

TEST_P(DrawsTest, LogitsThatAreNotFiniteGiveNoToken) {
  const Ids banned = {700};
  for (const DType dtype : kHeadTypes) {
    for (const float scale : {1.0F, 4.0F, -4.0F, std::numeric_limits<float>::quiet_NaN()}) {
      Row logits(1000);
      logits[banned[0]] = 1e38F;
      ProgramRig rig(GetParam(), WithLogits({logits}, scale, dtype), {});
      const Draws draws = {.sampling = {.temperature = 1, .top_k = 5},
                           .top_tokens = 1,
                           .banned = banned,
                           .banned_draws = 1};
      const std::vector<Bytes> outputs =
          rig.Advance({DraftOf(0, {0}, draws),
                       DraftOf(1, {0}, {}),
                       {kZeros, 2, kDecode, InputOf({0, 1}), Readout::kLogProbabilities}});
      const bool finite = scale == 1;
      EXPECT_EQ(As<ScoredToken>(outputs[0])[0].token.id != kNoToken, finite) << scale;
      EXPECT_EQ(As<ScoredToken>(outputs[0])[0].top[0].id, finite ? 700 : kNoToken) << scale;
      EXPECT_EQ(As<ScoredToken>(outputs[1])[0].token.id, finite ? 700 : kNoToken) << scale;
      EXPECT_EQ(std::isnan(As<float>(outputs[2])[1]), !finite) << scale;
    }
  }
}

TEST_P(DrawsTest, APromptsTokensAreScoredAcrossSlices) {
  const std::vector<Row> rows = VariedLogits(1003);
  ProgramRig rig(GetParam(), WithLogits(rows), {});
  rig.Advance({{kZeros, 0, kPrefill, InputOf({1})}});
  Ids ids(300);
  std::iota(ids.begin(), ids.end(), 2);
  const std::vector scored =
      As<ScoredToken>(rig.Advance({{0, 0, kPrefill, InputOf(ids), Readout::kScoredTokens}})[0]);
  for (size_t i = 0; i < ids.size(); ++i) {
    ASSERT_EQ(scored[i].token.id, ids[i]);
    ExpectScores(scored[i], kMaxTopTokens, rows[(ids[i] - 1) % rows.size()]);
  }
}

TEST_P(DrawsTest, ADraftSingleStepsAndDrawOnlyRunsDrawTheSameBits) {
  constexpr int kVocabulary = 3001;
  const Subject subject({{.model_type = "qwen3_5_text", .vocabulary_size = kVocabulary}});
  ProgramRig rig(GetParam(), subject.program(), {});
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    SCOPED_TRACE(round);
    RandomDraft draft(Ids{3, 700, 2999}, kVocabulary, random);
    for (LogitBias& bias : draft.biases) bias.bias = 8;
    const int count = static_cast<int>(draft.ids.size());
    const Bytes drafted = rig.Advance({DraftOf(0, draft.ids, draft.draws)})[0];

    Draws lone = draft.draws;
    lone.count = 1;
    for (int i = 0; i < count; ++i, --lone.banned_draws) {
      if (i > 0) {
        const auto seen = std::ranges::find(draft.seen, draft.ids[i], &SeenToken::id);
        ++(seen == draft.seen.end() ? draft.seen.emplace_back(draft.ids[i], 0) : *seen).times_drawn;
        if (lone.masks != nullptr) draft.masks.masks[0] = draft.masks.masks[i];
      }
      lone.seen = draft.seen;
      const std::vector<Bytes> outputs = rig.Advance(
          {{.from = 0, .to = kZeros, .phase = kDecode, .rewind = count - 1 - i, .draws = lone},
           {.from = i == 0 ? kZeros : 1,
            .to = 1,
            .phase = kDecode,
            .input = InputOf({draft.ids[i]}),
            .draws = lone}});
      const std::span expected =
          std::span(drafted).subspan(i * sizeof(ScoredToken), sizeof(ScoredToken));
      ASSERT_TRUE(std::ranges::equal(outputs[0], expected));
      ASSERT_TRUE(std::ranges::equal(outputs[1], expected));
    }
    ASSERT_TRUE(rig.Export(0) == rig.Export(1));
  }
}

// Were a mask awaited on the thread that starts the job, this would never end.
TEST_P(DrawsTest, AJobStartsBeforeItsMasksAreReady) {
  ProgramRig rig(GetParam(), WithLogits(VariedLogits(40)), {});
  std::promise<void> ready;
  GivenMasks masks;
  masks.masks = {{0, 0}};
  masks.ready = ready.get_future();
  rig.Start(0, {{.from = kZeros,
                 .to = 0,
                 .phase = kPrefill,
                 .input = InputOf(Ids(20)),
                 .draws = {.count = 1, .masks = &masks}}});
  masks.masks[0][1] = 1 << 5;
  ready.set_value();
  EXPECT_EQ(As<ScoredToken>(rig.Finish(0)[0])[0].token.id, 37);
}

// The lists of seen tokens are more than the GPU's RuleBuffer holds at once.
TEST_P(DrawsTest, LongHistoriesAreAllPenalized) {
  constexpr int kVocabulary = 50'000;
  constexpr int kSessions = 30;
  ProgramRig rig(GetParam(), WithLogits({Row(kVocabulary)}), {.slots = kSessions});
  std::vector<std::vector<SeenToken>> seen(kSessions);
  std::vector<Step> runs;
  for (int slot = 0; slot < kSessions; ++slot) {
    for (int id = 0; id < kVocabulary; ++id) seen[slot].push_back({id, id == 1000 * slot ? 1 : 2});
    runs.push_back(DraftOf(slot, {0}, {.sampling = {.frequency_penalty = 1}, .seen = seen[slot]}));
  }
  const std::vector<Bytes> outputs = rig.Advance(runs);
  for (int slot = 0; slot < kSessions; ++slot) {
    EXPECT_EQ(As<ScoredToken>(outputs[slot])[0].token.id, 1000 * slot);
  }
}

}  // namespace
}  // namespace rondo::test
