#include "server/rpc/generate_settings.h"

#include <gtest/gtest.h>

#include <string>

#include "google/protobuf/text_format.h"
#include "server/core/record.h"
#include "tests/support/random_operator.h"
#include "tests/support/specs.h"

namespace rondo::test {
namespace {

class GenerateDigest : public testing::Test {
 protected:
  GenerateDigest() {
    model_.vocabulary_size = 100;
    model_.stop_ids = {2};
    model_.default_sampling = {.temperature = 0.6, .top_k = 20};
  }

  GenerateSettings Read(const std::string& fields) const {
    v1::GenerateRequest request;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(
        "session: 's' position: 9 max_tokens: 50 " + fields, &request));
    GenerateSettings settings;
    EXPECT_FALSE(ReadGenerateSettings({}, model_, request, settings).has_value());
    return settings;
  }

  Model model_{"lm", RandomOperator(TunedSpec(Family::kKda, DType::kBf16, 1, 1), /*seed=*/1)};
  const Append prompt_{.position = Position{9}, .tokens = 2};
};

TEST_F(GenerateDigest, CoversThePromptAndTheSettingsButNotSkipTokensOrARandomSeed) {
  const uint64_t digest = DigestOf(prompt_, Read("prompt: [1, 2]"));
  EXPECT_TRUE(HasDigest(prompt_, Read("prompt: [1, 2] skip_tokens: 7"), digest));
  for (const char* other : {"prompt: [1, 3]", "prompt: [1, 2] ignore_eos: true",
                            "prompt: [1, 2] sampling { min_p: 0.1 }"}) {
    EXPECT_FALSE(HasDigest(prompt_, Read(other), digest)) << other;
  }
}

// Saved records of format 1 hold digests like these, so the numbers must never change.
TEST_F(GenerateDigest, StillMatchesADigestSavedInFormatOne) {
  constexpr uint64_t kPlain = 0x4d71359cac121628;
  constexpr uint64_t kSampled = 0x2aa070150c07152d;
  const GenerateSettings sampled = Read(
      "prompt: [1, 2] stop_token_ids: [7, 3] "
      "sampling { temperature: 0.5 top_k: 4 top_p: 0.25 seed: 11 }");
  EXPECT_TRUE(HasDigest(prompt_, Read("prompt: [1, 2]"), kPlain));
  EXPECT_TRUE(HasDigest(prompt_, sampled, kSampled));
  EXPECT_FALSE(HasDigest(prompt_, sampled, kPlain));
}

}  // namespace
}  // namespace rondo::test
