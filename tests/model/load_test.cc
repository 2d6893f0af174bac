#include "server/model/load.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <memory>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/page.h"
#include "spdlog/sinks/ostream_sink.h"
#include "spdlog/spdlog.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/model/load_fixture.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::vector<std::string> StatesOf(const Model& model) {
  std::vector<std::string> states;
  for (const StateTensor& tensor : StateLayout(model.program).Tensors()) {
    states.push_back(absl::StrCat(tensor.name, " ", DescribeShape(tensor.shape)));
  }
  return states;
}

TEST_F(LoadTest, DescribesALanguageModel) {
  Write({.dtype = DType::kBf16});
  const Model model = Load();
  EXPECT_EQ(model.kind, ModelKind::kLanguageModel);
  EXPECT_EQ(model.family, Family::kSsd);
  EXPECT_EQ(model.dtype, DType::kBf16);
  EXPECT_EQ(model.vocabulary_size, 101);
  EXPECT_EQ(model.inputs.at(0).name, "token_ids");
  EXPECT_EQ(model.output_bytes, 64 * 2);
  EXPECT_THAT(StatesOf(model), ElementsAre("layers.0.state [4, 32, 16]",
                                           "layers.1.state [4, 32, 16]", "layers.0.conv [3, 192]",
                                           "layers.1.conv [3, 192]", "last_hidden [1, 64]"));
  // Six for a block, and the last norm.
  EXPECT_EQ(NetworkOf(model.program)->stages.size(), 2 * 6 + 1);
}

TEST_F(LoadTest, DescribesALayerWithNoPaddingInItsState) {
  Write({.model_type = "kimi_linear", .value_heads = 3, .key_dim = 5, .taps = 3});
  options_.dtype = DType::kFp16;
  const Model layer = Layer(1);
  EXPECT_EQ(layer.kind, ModelKind::kLayer);
  EXPECT_EQ(layer.family, Family::kKda);
  EXPECT_EQ(layer.inputs.at(0).name, "hidden");
  EXPECT_EQ(layer.input_bytes, 64 * 2);
  EXPECT_THAT(StatesOf(layer),
              ElementsAre("state [3, 5, 5]", "conv_q [2, 15]", "conv_k [2, 15]", "conv_v [2, 15]"));
}

TEST_F(LoadTest, DescribesAHybrid) {
  Write({.model_type = "qwen3_5_text", .dtype = DType::kBf16, .layers = 4});
  const Model model = Load();
  EXPECT_EQ(model.family, Family::kGdn);
  EXPECT_THAT(StatesOf(model), ElementsAre("layers.0.state [4, 32, 16]",
                                           "layers.2.state [4, 32, 16]", "layers.0.conv [3, 192]",
                                           "layers.2.conv [3, 192]", "last_hidden [1, 64]"));
  // Two layers, each with keys and values of two heads of 32.
  EXPECT_EQ(StateLayout(model.program).page_bytes(), 2 * 2 * 2 * 32 * kPageTokens * 2);
  // Six for a mixer, four for attention, four for an MLP, and the last norm.
  EXPECT_EQ(NetworkOf(model.program)->stages.size(), 2 * 6 + 2 * 4 + 4 * 4 + 1);
}

TEST_F(LoadTest, AModelMayHaveNoRecurrence) {
  Write({.model_type = "llama"});
  const Model model = Load();
  EXPECT_EQ(NameOf(model.family), "none");
  EXPECT_THAT(StatesOf(model), ElementsAre("last_hidden [1, 64]"));
  EXPECT_THAT(LoadLayer("layer", 0, options_).status().message(), HasSubstr("served only whole"));
}

TEST_F(LoadTest, TheContextLimitIsAtMostThatOfTheCheckpoint) {
  const auto limit = [&] { return NetworkOf(Load().program)->max_context_tokens; };
  Write({.model_type = "qwen3", .max_context_tokens = 300},
        Set("rope_scaling",
            R"({"type": "yarn", "factor": 4, "original_max_position_embeddings": 250})"));
  EXPECT_EQ(limit(), 1000);
  Write({.model_type = "qwen3", .max_context_tokens = 300});
  EXPECT_EQ(limit(), 300);
  const std::string fingerprint = Load().fingerprint;

  options_.max_context_tokens = 100;
  EXPECT_EQ(limit(), 100);
  EXPECT_EQ(Load().fingerprint, fingerprint);
  options_.max_context_tokens = 301;
  EXPECT_THAT(Error(), AllOf(HasSubstr("max_context_tokens is 301"), HasSubstr("1 to 300 tokens")));
  Write({});
  EXPECT_EQ(limit(), 0);
}

TEST_F(LoadTest, AWindowIsPartOfTheSlotUnlessNoContextCanOutgrowIt) {
  Write({.model_type = "qwen3", .window = 299, .max_context_tokens = 300});
  EXPECT_THAT(StatesOf(Load()),
              ElementsAre("last_hidden [1, 64]", "layers.1.attention [299, 4, 32]"));
  options_.max_context_tokens = 100;
  EXPECT_EQ(StatesOf(Load()).size(), 2) << "a snapshot fits whatever the config's limit";
  Write({.model_type = "qwen3", .window = 300, .max_context_tokens = 300});
  EXPECT_THAT(StatesOf(Load()), ElementsAre("last_hidden [1, 64]"));
}

TEST_F(LoadTest, SkipsOnlyTensorsThatAreKnownToBeUnused) {
  const std::pair<std::string, std::string> unused[] = {
      {"qwen3_5_text", "mtp.layers.0.mlp.up_proj.weight"},
      {"qwen3_5_text", "model.visual.pos_embed.weight"},
      {"nemotron_h", "mtp.layers.0.norm.weight"},
      {"llama", "model.layers.1.self_attn.rotary_emb.inv_freq"},
      {"gated_deltanet", "model.layers.0.attn.D"},
  };
  for (const auto& [model_type, name] : unused) {
    Write({.model_type = model_type});
    const std::string fingerprint = Load().fingerprint;
    Write({.model_type = model_type}, AddTensor(name), 2);
    EXPECT_EQ(Load().fingerprint, fingerprint) << name;
    Write({}, AddTensor(name), 2);
    EXPECT_THAT(Error(), HasSubstr(absl::StrCat("'", name, "' is no part of the model")));
  }

  Write({}, AddTensor("backbone.layers.1.mixer.in_proj.weight_scale"));
  EXPECT_EQ(LoadLayer("layer", 0, options_).status(), absl::OkStatus());
  EXPECT_THAT(LoadLayer("layer", 1, options_).status().message(), HasSubstr("weight_scale' is no"));
}

TEST_F(LoadTest, RowsDoNotWidenWithDepth) {
  Write({.model_type = "gla", .layers = 1});
  const int width = NetworkOf(Load().program)->width;
  Write({.model_type = "gla", .layers = 3});
  EXPECT_EQ(NetworkOf(Load().program)->width, width);
}

TEST_F(LoadTest, NamesWhatIsWrong) {
  struct Case {
    Edit edit;
    std::string error;
    std::string model_type = "mamba2";
  };
  const std::string out_projection = absl::StrCat("tensor '", kOutProjection, "' ");
  const Case cases[] = {
      {Drop(kOutProjection), out_projection + "is missing"},
      {Drop(kHead), "tensor 'lm_head.weight' is missing"},
      {Drop("backbone.layers.1.norm.weight"), "'backbone.layers.1.norm.weight' is missing"},
      {[](auto& c) { c.tensors.at(kOutProjection).shape = {128, 64}; },
       out_projection + "has shape [128, 64], but config.json implies [64, 128]"},
      {[](auto& c) { c.tensors.at(kOutProjection).dtype = safetensors::ElementType::Int32(); },
       out_projection + "is I32"},
      {Store(kOutProjection, 77, std::numeric_limits<float>::quiet_NaN()),
       out_projection + "is not finite at index 77"},
      {Store("backbone.layers.0.mixer.A_log", 1, 100), "A_log' has 100, whose exponential"},
      {Set("num_hidden_layers", "3"), "'backbone.layers.2.mixer.A_log' is missing"},
      {Set("use_bias", "true"), "in_proj.bias' is missing"},
      {Set("vocab_size", "100"), "implies [100, 64]"},
      {Drop("model_type"), "config.json: 'model_type' is missing"},
      {Drop("hidden_size"), "'hidden_size' is missing"},
      {Set("model_type", R"("jamba")"),
       "is 'jamba', which is not supported. These are: echo, falcon"},
      {Set("quantization_config", R"({"quant_method": "gptq"})"), "'quant_method' is 'gptq'"},
      {Set("hidden_act", R"("gelu")"), "'hidden_act' is 'gelu'"},
      {Set("hidden_size", "64,"), "config.json: not JSON at byte"},
      {Set("num_heads", "0"), "'num_heads' must be an integer from 1 to"},
      {Set("num_heads", "1e30"), "'num_heads' must be an integer from 1 to"},
      {Set("state_size", "513"), "'state_size' must be an integer from 1 to 512"},
      {Set("n_groups", "3"), "'n_groups' must divide the 4 heads"},
      {Set("conv_kernel", "1"), "'conv_kernel' must be at least 2"},
      {Set("use_bias", "1"), "'use_bias' must be true or false"},
      {Set("layer_norm_epsilon", "NaN"), "'layer_norm_epsilon' must be a finite number"},
      {Set("layer_norm_epsilon", "0"), "'layer_norm_epsilon' must be positive"},
      {Set("time_step_limit", "[1, 0.5]"), "'time_step_limit' must be [least, most]"},
      {Set("eos_token_id", R"(["end"])"), "'eos_token_id' must hold only numbers"},
      {Set("num_hidden_layers", "1"), "'backbone.layers.1.mixer.A_log' is no part of the model"},
      {Set("use_conv_bias", "false"), "conv1d.bias' is no part of the model"},
      {AddTensor("mtp\\u001b"), "'mtp\\x1b' is no part of the model"},
      {Set("hidden_act", R"("\u001b[2J")"), "'hidden_act' is '\\x1b[2J'"},
      {Set("D_has_hdim", "true"), "'D_has_hdim' asks for a variant"},
      {Set("dt_limit", "[1]"), "'dt_limit' must be [least, most]"},
      {Set("num_local_experts", "1"), "'num_experts_per_tok' exceeds the 1", "granitemoehybrid"},
      {Set("num_local_experts", "1025"), "'num_local_experts' must be", "granitemoehybrid"},
      {Drop("num_local_experts"), "router.layer.weight' is missing", "granitemoehybrid"},
      {Set("layer_types", "[]"), "'layer_types' lists no layers", "nemotron_h"},
      {Set("layer_types", R"(["conv"])"), "an entry for each of the 2 layers", "lfm2"},
      {Set("layer_types", R"(["conv", "mamba"])"), "'layer_types' has 'mamba'", "lfm2"},
      {Set("layer_types", R"(["attention", "sliding_attention"])"), "no window is in", "qwen3"},
      {Set("head_dim", "40"), "'head_dim' gives attention heads of size 40", "llama"},
      {Drop("head_dim"), "'num_attention_heads' gives attention heads of size 16", "llama"},
      {Set("num_key_value_heads", "3"), "'num_key_value_heads' must divide", "llama"},
      {Set("is_causal", "false"), "'is_causal' asks for a variant", "llama"},
      {Set("per_layer_config", R"({"0": {}})"), "'per_layer_config' asks for a variant", "llama"},
      {Set("rope_scaling", R"({"type": "dynamic"})"), "'type' is 'dynamic'", "llama"},
      {Set("rope_scaling", R"({"rope_type": "yarn"})"), "'factor' is missing", "llama"},
      {Set("rope_parameters", R"({"rope_type": "yarn", "factor": 2, "mscale": 1})"),
       "'mscale' asks for a variant", "llama"},
      {Set("rope_parameters", R"({"full_attention": {}})"), "each type of layer", "qwen3"},
      {Set("rope_theta", "0"), "'rope_theta' must be greater than 1", "llama"},
      {Set("partial_rotary_factor", "0.5"), "'partial_rotary_factor' asks for a variant", "llama"},
      {Set("partial_rotary_factor", "0.1"), "must give an even number", "qwen3_5_text"},
      {Set("output_gate_type", R"("sigmoid")"), "'output_gate_type' is 'sigmoid'", "qwen3_5_text"},
      {Set("attention_multiplier", "0"), "must be positive", "granitemoehybrid"},
      {Set("position_embedding_type", R"("alibi")"), "asks for a variant", "granitemoehybrid"},
      {Set("ssm_multipliers", "[1, 2]"), "must hold 5 finite numbers", "falcon_h1"},
      {Set("attn", R"({"layers": [1], "num_heads": 2})"), "implies [64, 64]", "gated_deltanet"},
      {Set("attn", "[1]"), "'attn' must hold only objects", "gla"},
      {Set("attnres_block_size", "2"), "'attnres_block_size' asks for a variant", "gla"},
      {Set("feature_map", R"("relu")"), "'feature_map' asks for a variant", "gla"},
      {Set("expand_v", "64"), "'expand_v' gives heads of size 1024", "gated_deltanet"},
      {Set("use_short_conv", "false"), "'use_short_conv' asks for a variant", "gated_deltanet"},
  };
  for (const auto& [edit, error, model_type] : cases) {
    Write({.model_type = model_type}, edit);
    EXPECT_THAT(Error(), AllOf(HasSubstr(folder_.native()), HasSubstr(error)));
  }
}

TEST_F(LoadTest, NamesWhatIsWrongWithTheFiles) {
  EXPECT_THAT(Error(), AllOf(HasSubstr("config.json"), HasSubstr("No such file")));

  Write({});
  const fs::path weights = folder_ / "model.safetensors";
  fs::resize_file(weights, fs::file_size(weights) - 1);
  EXPECT_THAT(Error(), AllOf(HasSubstr(weights.native()), HasSubstr(kHead)));

  fs::remove(weights);
  EXPECT_THAT(Error(), HasSubstr("has neither model.safetensors nor"));
  WriteFile(folder_ / "pytorch_model.bin", "");
  EXPECT_THAT(Error(), HasSubstr("only as a pickle"));
  WriteFile(folder_ / "model.safetensors.index.json", R"({"weight_map": {"w": "../other"}})");
  EXPECT_THAT(Error(), HasSubstr("'w' is in '../other', which is not a file of the folder"));
}

TEST_F(LoadTest, RefusesAConfigThatWouldFillTheMemory) {
  Write({}, Set("nested", std::string(1 << 20, '[') + std::string(1 << 20, ']')));
  EXPECT_THAT(Error(), HasSubstr("config.json: nested more than 64 deep"));
  std::string zeros(2 << 22, '0');
  for (size_t i = 1; i < zeros.size(); i += 2) zeros[i] = ',';
  Write({}, Set("long", absl::StrCat("[", zeros, "0]")));
  EXPECT_THAT(Error(), HasSubstr("config.json: more than 4194304 values"));
}

TEST_F(LoadTest, ALayerOpensOnlyItsOwnShards) {
  Write({.layers = 4}, nullptr, 4);
  const std::string fingerprint = Layer(0).fingerprint;
  fs::remove(folder_ / "model-00003-of-00004.safetensors");
  EXPECT_EQ(Layer(0).fingerprint, fingerprint);
  EXPECT_THAT(Error(), HasSubstr("model-00003-of-00004.safetensors"));
}

TEST_F(LoadTest, ListsTheLayersThatCanBeServed) {
  Write({.model_type = "kimi_linear", .layers = 3}, Drop("model.layers.1.self_attn.b_proj.weight"));
  for (const int index : {-1, 1, 3}) {
    EXPECT_THAT(
        LoadLayer("layer", index, options_).status().message(),
        HasSubstr(absl::StrCat("layer ", index, " has no recurrent mixer. These do: [0, 2]")));
  }
}

TEST_F(LoadTest, ReadsEverySpellingOfNoTimeStepLimit) {
  const auto dt_max = [&](const char* limit) {
    Write({}, Set("time_step_limit", limit));
    return std::get<Recur>(NetworkOf(Layer(0).program)->stages.at(2)).op.spec.dt_max;
  };
  EXPECT_EQ(dt_max("[0, 5]"), 5.0F);  // No limit is also the default, so show that the key is read.
  for (const char* limit :
       {"[0, Infinity]", R"([0.0, {"__float__": "Infinity"}])", "[0, 1e308]", "null"}) {
    EXPECT_EQ(dt_max(limit), std::numeric_limits<float>::infinity()) << limit;
  }
}

TEST_F(LoadTest, SharesATiedMatrixHoweverItIsSaved) {
  const auto is_shared = [&](const Edit& edit) {
    Write({.tied = true}, edit);
    const Model model = Load();
    const Vocabulary& vocabulary = *NetworkOf(model.program)->vocabulary;
    return vocabulary.embedding == vocabulary.head;
  };
  const Edit copy = [](RandomCheckpoint& c) { c.tensors[kHead] = c.tensors.at(kEmbedding); };
  EXPECT_TRUE(is_shared(nullptr));
  EXPECT_TRUE(is_shared(copy));
  EXPECT_TRUE(is_shared([&](RandomCheckpoint& c) { copy(c), Drop(kEmbedding)(c); }));
  EXPECT_FALSE(is_shared([&](RandomCheckpoint& c) { copy(c), Store(kHead, 0, 9)(c); }));
}

TEST_F(LoadTest, PrefersTheStopIdsOfTheGenerationConfig) {
  Write({});
  EXPECT_THAT(Load().stop_ids, IsEmpty());
  Write({.stop_id = 7});
  EXPECT_THAT(Load().stop_ids, ElementsAre(7));
  WriteFile(folder_ / "generation_config.json", R"({"eos_token_id": [0, 100, 101]})");
  EXPECT_THAT(Load().stop_ids, ElementsAre(0, 100));
}

TEST_F(LoadTest, WarnsOfADefaultForSamplingThatItIgnores) {
  Write({});
  const auto log_of = [&](const std::string& temperature, float expected) {
    WriteFile(folder_ / "generation_config.json",
              absl::StrCat(R"({"top_k": 5, "temperature": )", temperature, "}"));
    std::ostringstream log;
    auto& sinks = spdlog::default_logger()->sinks();
    sinks.push_back(std::make_shared<spdlog::sinks::ostream_sink_mt>(log));
    const Sampling sampling = Load().default_sampling;
    sinks.pop_back();
    EXPECT_EQ(sampling.temperature, expected);
    EXPECT_EQ(sampling.top_k, 5);
    return log.str();
  };
  EXPECT_THAT(log_of("0.5", 0.5F), IsEmpty());
  EXPECT_THAT(log_of(R"("0.5")", 1), HasSubstr("'temperature' must be a finite number"));
  EXPECT_THAT(log_of("-2", 1), HasSubstr("'temperature' must be finite and at least 0"));
}

TEST_F(LoadTest, ReportsProgressOverTheLayersOwnBytes) {
  int64_t bytes = 0;
  Write({}, [&](RandomCheckpoint& checkpoint) {
    for (const auto& [name, tensor] : checkpoint.tensors) {
      if (name.starts_with("backbone.layers.1.mixer.")) bytes += std::ssize(tensor.data);
    }
  });
  std::vector<int64_t> steps;
  options_.on_progress = [&](int64_t done, int64_t total) {
    EXPECT_EQ(total, bytes);
    steps.push_back(done);
  };
  Layer(1);
  ASSERT_GT(steps.size(), 1);
  EXPECT_TRUE(std::ranges::is_sorted(steps));
  EXPECT_EQ(steps.back(), bytes);
}

}  // namespace
}  // namespace rondo::test
