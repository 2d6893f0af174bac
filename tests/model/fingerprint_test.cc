#include <algorithm>
#include <filesystem>
#include <set>
#include <string>
#include <utility>

#include "gtest/gtest.h"
#include "server/model/examples.h"
#include "tests/model/load_fixture.h"

namespace rondo::test {
namespace {

TEST_F(LoadTest, TheFingerprintIgnoresHowAModelIsStoredAndServed) {
  Write({});
  const std::string fingerprint = Load().fingerprint;
  Write({.stop_id = 3}, Set("chunk_size", "64"), 3);
  options_ = {temporary_ / "moved", DType::kBf16, /*drafts=*/false, /*same_bits=*/true};
  std::filesystem::rename(folder_, options_.checkpoint);
  EXPECT_EQ(LoadLanguageModel("other", options_).value().fingerprint, fingerprint);
}

TEST_F(LoadTest, TheFingerprintFollowsTheMathematics) {
  const std::pair<std::string, Edit> variants[] = {
      {"mamba2", nullptr},
      {"mamba2", Store(kOutProjection, 8191, 1)},
      {"mamba2", Store(kHead, 0, 1)},
      {"mamba2", Set("layer_norm_epsilon", "1e-6")},
      {"mamba2", Set("time_step_limit", "[0, 5]")},
      {"gated_deltanet", nullptr},
      {"gated_deltanet", Set("allow_neg_eigval", "true")},
      {"gla", nullptr},
      {"gla", Set("clamp_min", "-0.1")},
      {"llama", nullptr},
      {"llama", Set("rms_norm_eps", "1e-5")},
      {"llama", Set("rope_theta", "5e5")},
      {"llama",
       [](auto& c) {
         c.config["num_attention_heads"] = "2";
         c.config["num_key_value_heads"] = "1";
         c.config["head_dim"] = "64";
       }},
      {"llama", Set("rope_scaling", R"({"type": "yarn", "factor": 1, "attention_factor": 2})")},
      {"qwen3", nullptr},
      {"qwen3",
       [](auto& c) {
         c.config["use_sliding_window"] = "true";
         c.config["sliding_window"] = "100";
         c.config["max_window_layers"] = "1";
       }},
      {"olmo_hybrid", nullptr},
      {"olmo_hybrid", Set("rope_theta", "null")},
      {"olmo_hybrid", Set("rms_norm_eps", "1e-5")},
      {"granitemoehybrid", nullptr},
      {"granitemoehybrid", Set("position_embedding_type", R"("rope")")},
      {"granitemoehybrid", Set("attention_multiplier", "3")},
      {"granitemoehybrid", Set("embedding_multiplier", "3")},
      {"granitemoehybrid", Set("residual_multiplier", "3")},
      {"granitemoehybrid", Set("logits_scaling", "3")},
      {"falcon_h1", nullptr},
      {"falcon_h1", Set("ssm_in_multiplier", "3")},
      {"falcon_h1", Set("ssm_out_multiplier", "3")},
      {"falcon_h1", Set("ssm_multipliers", "[1, 1, 1, 1, 3]")},
      {"falcon_h1", Set("attention_in_multiplier", "3")},
      {"falcon_h1", Set("attention_out_multiplier", "3")},
      {"falcon_h1", Set("mlp_multipliers", "[3, 0.75]")},
  };
  std::set<std::string> seen;
  for (const auto& [model_type, edit] : variants) {
    Write({.model_type = model_type}, edit);
    EXPECT_TRUE(seen.insert(Load().fingerprint).second) << "variant " << seen.size();
  }
}

// These change the mathematics, but stored states must still fit: see docs/models.md#fingerprints.
TEST_F(LoadTest, SettingsThatTheFirstReleaseIgnoredLeaveItsFingerprintsAsTheyWere) {
  const std::pair<std::string, Edit> variants[] = {
      {"mamba2", Set("dt_limit", "[0.001, 0.1]")},
      {"mamba2", Set("norm_eps", "1e-3")},
      {"mamba2", [](auto& c) { Set("rmsnorm", "true")(c), Set("norm_before_gate", "true")(c); }},
      {"gated_deltanet", Set("output_gate_activation", R"("sigmoid")")},
  };
  for (const auto& [model_type, edit] : variants) {
    Write({.model_type = model_type});
    const std::string fingerprint = Load().fingerprint;
    Write({.model_type = model_type}, edit);
    EXPECT_EQ(Load().fingerprint, fingerprint) << model_type;
  }
}

// Stored snapshots hold fingerprints, so a change to these would orphan them.
TEST_F(LoadTest, FingerprintsNeverChange) {
  struct Case {
    CheckpointSpec spec;
    bool whole;  // The language model, or else its layer 0.
    std::string fingerprint;
  };
  const Case cases[] = {
      // As version 0.1 gave them.
      {{.model_type = "gla", .layers = 1}, true, "ea63ff4372d02f7e19fa142146a48de8"},
      {{.model_type = "mamba2"}, true, "e2c2c4ba75a1e97d9edaae497f7d3746"},
      {{.dtype = DType::kBf16, .tied = true}, true, "6ed61c28ef30015a7f2559476fb0c9a6"},
      {{.model_type = "gated_deltanet"}, true, "ce41ddc8e10289cb3626ddadcb1ba471"},
      {{.model_type = "mamba2"}, false, "5d4a7fface28651fa7e81a1239168ece"},
      {{.model_type = "gla"}, false, "8ae42fbf76557c4768e198ff65364443"},
      {{.model_type = "kimi_linear"}, false, "bec213e31e4439a3e0b0b24852eeef82"},
      {{.model_type = "qwen3_5_text"}, false, "299eb0d093142ac654632f53eaf7a359"},
      {{.model_type = "nemotron_h"}, false, "5d4a7fface28651fa7e81a1239168ece"},
      {{.model_type = "granitemoehybrid", .key_heads = 1},
       false,
       "cbd4ca2d54ff17832e76efdaafab7696"},
      {{.model_type = "granitemoehybrid", .key_heads = 2},
       false,
       "1dab1eb163b5ee232a0d90389e2bbdc3"},
      // With attention.
      {{.model_type = "qwen3_5_text"}, true, "8d62ae000ddb0b1df538d91ac2d40344"},
      {{.model_type = "falcon_h1"}, true, "7696813bfd42dbf93b68ae0be371748c"},
      {{.model_type = "olmo_hybrid"}, true, "c20a932a14c0b66c2ae6791515ffa167"},
      {{.model_type = "qwen3", .window = 9}, true, "e07ca23e85c4ba03fa2ede391d051fd5"},
  };
  for (const auto& [spec, whole, fingerprint] : cases) {
    Write(spec, [](RandomCheckpoint& checkpoint) {
      for (auto& [name, tensor] : checkpoint.tensors) std::ranges::fill(tensor.data, std::byte{1});
    });
    EXPECT_EQ((whole ? Load() : Layer(0)).fingerprint, fingerprint) << spec.model_type;
  }
  const Operator op = {.spec = {.family = Family::kSsd,
                                .key_heads = 1,
                                .value_heads = 1,
                                .key_dim = 2,
                                .value_dim = 3},
                       .parameters = {.a_log = {1}, .dt_bias = {2}, .d = {3}}};
  EXPECT_EQ(Model("operator", op).fingerprint, "498cc8286f41248df9b62c6e4e187fd1");
}

TEST(FingerprintTest, FollowsAnOperatorsShapeAndParametersAlone) {
  const Model model = ExampleModels().front();
  const auto after = [&](void (*edit)(Operator&)) {
    Operator op = std::get<Operator>(model.program);
    edit(op);
    return Model("other", op).fingerprint;
  };
  EXPECT_EQ(after([](Operator& op) { op.spec.drafts = false; }), model.fingerprint);
  EXPECT_EQ(after([](Operator& op) { op.spec.dtype = DType::kFp32; }), model.fingerprint);
  EXPECT_NE(after([](Operator& op) { op.spec.value_dim = 32; }), model.fingerprint);
  EXPECT_NE(after([](Operator& op) { op.spec.q_scale = 1; }), model.fingerprint);
  EXPECT_NE(after([](Operator& op) { op.parameters.dt_bias.back() = 0; }), model.fingerprint);
}

}  // namespace
}  // namespace rondo::test
