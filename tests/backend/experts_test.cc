// The Experts stage and latent attention, each as a network of its own.
#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/backend/subject.h"
#include "tests/support/random_experts.h"

namespace rondo::test {
namespace {

using testing::FloatNear;
using testing::Pointwise;

class ExpertsTest : public DeviceTest {
 protected:
  // The outputs for the tokens of one run.
  static Bytes Run(ProgramRig& rig, const Bytes& input) {
    return rig.Advance({{kZeros, 0, kPrefill, input}})[0];
  }

  static ProgramRig RigOf(const Experts& stage, DType dtype) {
    // A network needs a state. The experts overwrite this stage's output.
    const Convolve stateful = {"conv", {0, 1}, {stage.out.first, 1}, 2, {0, 0}, {0}};
    const Network network = {.dtype = dtype,
                             .same_bits = true,
                             .width = 2 * stage.out.first,
                             .input = stage.in,
                             .output = stage.out,
                             .stages = {stateful, stage}};
    return {GetParam(), std::make_shared<const Network>(network), {}};
  }

  // The weight of each expert, for a token with these logits. Expert e writes 1 to column e.
  static std::vector<float> WeightsFor(Routing routing, std::vector<float> logits,
                                       const std::vector<float>& bias = {}) {
    constexpr int kColumns = 16;
    std::vector<float> identity(size_t{kColumns} * kColumns);
    for (size_t i = 0; i < kColumns; ++i) identity[i * kColumns + i] = 1;
    const auto rows = [&](int64_t first, int64_t count, int64_t columns) {
      const std::span values = std::span(identity).subspan(first * kColumns);
      return Matrix{columns, {{.rows = count, .data = std::as_bytes(values).data()}}};
    };
    Experts stage = {.router_in = {0, kColumns},
                     .in = {0, kColumns},
                     .out = {kColumns, kColumns},
                     .routing = routing,
                     .router = rows(0, routing.logits(), kColumns),
                     .bias = bias};
    for (int e = 0; e < routing.all_experts(); ++e) {
      stage.experts.push_back({rows(kColumns - 1, 1, kColumns), rows(e, kColumns, 1)});
    }
    logits.resize(kColumns);
    logits.back() = 1;
    const std::span input = std::as_bytes(std::span(logits));
    ProgramRig rig = RigOf(stage, DType::kFp32);
    std::vector<float> weights = As<float>(Run(rig, {input.begin(), input.end()}));
    weights.resize(routing.all_experts());
    return weights;
  }

  static void ExpectMatchesReference(const ExpertsSpec& spec, DType dtype, int tokens) {
    SCOPED_TRACE(absl::StrCat(spec.format.name, " in ", NameOf(dtype), ", ", spec.routing.experts,
                              " experts of ", spec.width));
    const RandomExperts experts(spec);
    ProgramRig rig = RigOf(experts.stage(), dtype);
    const Bytes input = RandomElements(dtype, int64_t{tokens} * spec.columns, 1);
    const std::vector<double> in = Widen(dtype, input);
    const std::vector<double> expected = experts.Apply(std::vector<float>(in.begin(), in.end()));
    const double limit = dtype == DType::kFp32 ? 1e-5 : dtype == DType::kBf16 ? 1e-2 : 1.5e-3;
    const Bytes whole = Run(rig, input);
    EXPECT_EQ(FindMismatch(Widen(dtype, whole), expected, tokens, limit), std::nullopt);

    // These batches take other kernels on a GPU, or other widths of a tile.
    for (const int count : {1, 3, 6, 13, 37, 70, 90, 110, 125}) {
      if (count > tokens) break;
      const int64_t bytes = int64_t{count} * spec.columns * SizeOf(dtype);
      const Bytes last = Run(rig, {input.end() - bytes, input.end()});
      EXPECT_TRUE(last == Bytes(whole.end() - bytes, whole.end())) << count << " tokens";
    }
  }
};
RONDO_ON_EACH_DEVICE(ExpertsTest);

auto AreWeights(const std::vector<float>& weights) { return Pointwise(FloatNear(1e-3F), weights); }

TEST_P(ExpertsTest, ChoosesAmongLogitsThatAreAllNegative) {
  EXPECT_THAT(WeightsFor({.experts = 4, .chosen = 2}, {-9, -3, -5, -4}),
              AreWeights({0, 0.731, 0, 0.269}));
}

TEST_P(ExpertsTest, ABiasChangesTheChoiceButNotTheWeights) {
  const Routing routing = {
      .experts = 3, .chosen = 2, .scoring = Scoring::kSigmoid, .epsilon = 1e-20F, .scale = 2.5};
  EXPECT_THAT(WeightsFor(routing, {-20, -21, -30}, {30, 30, 0}), AreWeights({1.828, 0.672, 0}));
  EXPECT_THAT(WeightsFor(routing, {0, 9, 0}, {1, 0, 1}), AreWeights({1.25, 0, 1.25}));
}

TEST_P(ExpertsTest, ATieGoesToTheLowerExpert) {
  EXPECT_THAT(WeightsFor({.experts = 4, .chosen = 2, .normalizes = false}, {1, 1, 1, 1}),
              AreWeights({0.25, 0.25, 0, 0}));
}

TEST_P(ExpertsTest, OnlyTheBestGroupsCompete) {
  const Routing routing = {.experts = 6,
                           .chosen = 2,
                           .scoring = Scoring::kSigmoid,
                           .groups = 3,
                           .shared = SharedExpert::kGated};
  EXPECT_THAT(WeightsFor(routing, {9, -9, 1, 1, 2, -2, -1}),
              AreWeights({0, 0, 0.5, 0.5, 0, 0, 0.269}));
}

TEST_P(ExpertsTest, MatchesTheReferenceWithTheSameBitsInAnyBatch) {
  const Routing sigmoid = {.experts = 300,
                           .chosen = 10,
                           .scoring = Scoring::kSigmoid,
                           .scale = 2,
                           .groups = 5,
                           .chosen_groups = 2,
                           .shared = SharedExpert::kPlain};
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    // Every token takes the shared expert, which has several tiles on a GPU.
    ExpectMatchesReference({{.experts = 7, .chosen = 2, .shared = SharedExpert::kGated}, 136, 72},
                           dtype, 300);
    ExpectMatchesReference({sigmoid, 21, 5, false}, dtype, 40);
  }
  ExpectMatchesReference({{.experts = kMaxExperts, .chosen = kMaxChosenExperts}, 16, 8},
                         DType::kFp32, 40);
}

TEST_P(ExpertsTest, QuantisedExpertsMatchTheReference) {
  constexpr DType kTypes[] = {DType::kBf16, DType::kFp16, DType::kFp32};
  for (const WeightFormat& format : kQuantizedFormats) {
    for (const DType dtype : kTypes) {
      const bool gated = dtype != DType::kFp16;
      ExpectMatchesReference({{.experts = 3, .chosen = 2}, 288, 48, gated, format}, dtype, 38);
    }
  }
}

TEST_P(ExpertsTest, ATokenOfNanChangesNoOther) {
  const RandomExperts experts({{.experts = 5, .chosen = 2}, 20, 12});
  ProgramRig rig = RigOf(experts.stage(), DType::kBf16);
  Bytes input = RandomElements(DType::kBf16, int64_t{20} * 50, 1);
  const Bytes clean = Run(rig, input);
  StoreElement(DType::kBf16, std::numeric_limits<float>::quiet_NaN(), input.data(), 0);
  const Bytes beside = Run(rig, input);
  EXPECT_TRUE(std::isnan(LoadElement(DType::kBf16, beside.data(), 0)));
  const int64_t token_bytes = 20 * SizeOf(DType::kBf16);
  EXPECT_TRUE(std::equal(clean.begin() + token_bytes, clean.end(), beside.begin() + token_bytes));
}

// A row is each head's query, and then the key.
Program LatentProgram(const AttentionSpec& spec, DType dtype) {
  const int key = spec.query_heads * spec.head_dim;
  const Columns out = {key + spec.head_dim, spec.query_heads * spec.latent_dim};
  const Attend attend = {
      .name = "attention", .attention = {.spec = spec}, .key = key, .value = key, .out = out};
  return std::make_shared<const Network>(Network{.dtype = dtype,
                                                 .max_context_tokens = 1024,
                                                 .width = out.first + out.count,
                                                 .input = {0, out.first},
                                                 .output = out,
                                                 .stages = {attend}});
}

// The output of the last of the rows.
std::vector<double> AttendToLatents(const AttentionSpec& spec, std::span<const double> rows) {
  const size_t dim = spec.head_dim;
  const size_t width = (spec.query_heads + 1) * dim;
  std::vector<double> out;
  for (int head = 0; head < spec.query_heads; ++head) {
    const std::span query = rows.last(width).subspan(head * dim, dim);
    std::vector<double> sums(spec.latent_dim);
    double total = 0;
    for (size_t end = width; end <= rows.size(); end += width) {
      const std::span key = rows.first(end).last(dim);
      const double weight =
          std::exp(spec.scale * std::inner_product(key.begin(), key.end(), query.begin(), 0.0));
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * key[i];
      total += weight;
    }
    for (const double sum : sums) out.push_back(sum / total);
  }
  return out;
}

class LatentAttentionTest : public DeviceTest {};
RONDO_ON_EACH_DEVICE(LatentAttentionTest);

// The draft crosses the end of a page, where a GPU's decode also gains a third split.
TEST_P(LatentAttentionTest, MatchesTheReferenceAndCachesOnlyKeys) {
  constexpr int kPrompt = 508;
  constexpr int kTokens = kPrompt + kMaxDecodeTokens;
  const AttentionSpec full = {
      .query_heads = 2, .key_heads = 1, .head_dim = 576, .scale = 0.08, .latent_dim = 512};
  const AttentionSpec small = {
      .query_heads = 35, .key_heads = 1, .head_dim = 32, .scale = 0.3, .latent_dim = 24};
  for (const auto& [spec, dtype] :
       {std::pair(full, DType::kBf16), {small, DType::kFp16}, {full, DType::kFp32}}) {
    SCOPED_TRACE(NameOf(dtype));
    const Program program = LatentProgram(spec, dtype);
    EXPECT_EQ(StateLayout(program).page_bytes(), SizeOf(dtype) * kPageTokens * spec.head_dim);
    ProgramRig rig(GetParam(), program, {});
    const int64_t columns = NetworkOf(program)->input.count;
    const Bytes input = RandomElements(dtype, kTokens * columns, 1);
    const auto tokens = [&](int64_t first, int64_t end) {
      const int64_t bytes = InputBytesPerToken(program);
      return Bytes(input.begin() + first * bytes, input.begin() + end * bytes);
    };
    Bytes output = rig.Advance({{kZeros, 0, kPrefill, tokens(0, kPrompt)}})[0];
    Extend(output, rig.Advance({{0, 0, kDecode, tokens(kPrompt, kTokens)}})[0]);

    const std::vector<double> in = Widen(dtype, input);
    const std::vector<double> got = Widen(dtype, output);
    for (const int token : {0, 31, 32, 300, kPrompt - 1, kPrompt, kTokens - 1}) {
      const std::vector<double> expected =
          AttendToLatents(spec, std::span(in).first((token + 1) * columns));
      EXPECT_EQ(FindMismatch(std::span(got).subspan(token * expected.size(), expected.size()),
                             expected, spec.query_heads, dtype == DType::kFp32 ? 1e-5 : 5e-3),
                std::nullopt)
          << "token " << token;
    }

    // In slices and single steps, beside another session.
    Bytes pieces = rig.Advance({{kZeros, 1, kPrefill, tokens(0, kChunkTokens)}})[0];
    Extend(pieces, rig.Advance({{1, 1, kPrefill, tokens(kChunkTokens, kPrompt)}})[0]);
    for (int token = kPrompt; token < kTokens; ++token) {
      Extend(pieces, rig.Advance({{1, 1, kDecode, tokens(token, token + 1)},
                                  {kZeros, 2, kPrefill, tokens(9, 20)}})[0]);
    }
    EXPECT_TRUE(pieces == output);
  }
}

}  // namespace
}  // namespace rondo::test
