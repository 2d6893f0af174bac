// Kimi Linear, as published or as transformers names it in memory. Each layer is
//
//   h += self_attn(input_layernorm(h))                  KDA, or latent attention with no rotation
//   h += (mlp or block_sparse_moe)(post_attention_layernorm(h))
#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/mixture.h"

namespace rondo {
namespace {

Mixer ReadKimiMixer(const Module& module) {
  RequireSilu(module.config, "hidden_act");
  const bool nested = module.config.Has("linear_attn_config");
  const Settings config = module.config.Section("linear_attn_config");
  RefuseIf(config.Has("gate_lower_bound"), config, "gate_lower_bound");
  RefuseIf(config.Flag("use_full_rank_gate", false), config, "use_full_rank_gate");
  const int heads = config.Size(nested ? "num_heads" : "linear_num_heads", kMaxHeads);
  const int dim = config.Size(nested ? "head_dim" : "linear_head_dim", kMaxHeadDim);
  const int taps = Taps(config, nested ? "short_conv_kernel_size" : "linear_conv_kernel_dim");
  const OperatorSpec spec = {.family = Family::kKda,
                             .key_heads = heads,
                             .value_heads = heads,
                             .key_dim = dim,
                             .value_dim = dim,
                             .gate = Gate::kSoftplus};
  const auto low_rank = [&](const std::string& name) {
    return Feature{.projection = module.Projection(name + "_a_proj", dim),
                   .expansion = module.Weights(name + "_b_proj", heads * dim, dim)};
  };

  const std::string forget_gate = module.Has("forget_gate.A_log") ? "forget_gate." : "";
  Mixer mixer = {.op = module.ReadOperator(spec, forget_gate)};
  ReadQkv(module, taps, mixer);
  mixer.gate = low_rank(forget_gate + "f");
  mixer.beta.projection = module.Projection("b_proj", heads);
  mixer.output_gate = low_rank("g");
  mixer.modulate = HeadNorm(spec, module.Values("o_norm.weight", dim),
                            Positive(module.config, "rms_norm_eps", 1e-5F));
  mixer.modulate.activation = Activation::kSigmoid;
  mixer.output = module.Weights("o_proj", module.hidden_size, heads * dim);
  return mixer;
}

int LatentSize(const Settings& config, std::string_view key, int max, int fallback) {
  const int size = config.Size(key, max, fallback);
  if (size % kLatentDimMultiple != 0) {
    config.Refuse(key, absl::StrCat("must be a multiple of ", kLatentDimMultiple));
  }
  return size;
}

LatentAttention ReadKimiAttention(const Module& module) {
  constexpr float kLatentEpsilon = 1e-6F;  // Whatever rms_norm_eps says, as in transformers.
  const Settings& config = module.config;
  RefuseIf(!config.Flag("mla_use_nope", true), config, "mla_use_nope");
  const int heads = config.Size("num_attention_heads", kMaxWidth / kMaxLatentKeyDim, 32);
  const int latent = LatentSize(config, "kv_lora_rank", kMaxLatentDim, 512);
  const int shared = LatentSize(config, "qk_rope_head_dim", kMaxLatentKeyDim - kMaxLatentDim, 64);
  const int key_dim = LatentSize(config, "qk_nope_head_dim", kMaxAttentionDim, 128);
  const int value_dim = LatentSize(config, "v_head_dim", kMaxAttentionDim, 128);
  const bool has_bias = config.Flag("attention_bias", false);

  LatentAttention block = {
      .spec = {.query_heads = heads,
               .key_heads = 1,
               .head_dim = latent + shared,
               .scale = static_cast<float>(1 / std::sqrt(key_dim + shared)),
               .latent_dim = latent},
      .key_dim = key_dim,
      .value_dim = value_dim,
      .latent = {module.Projection("kv_a_proj_with_mqa", latent + shared, has_bias)},
      .latent_norm = {module.Values("kv_a_layernorm.weight", latent), kLatentEpsilon},
      .expansion = module.Weights("kv_b_proj", heads * (key_dim + value_dim), latent),
      .output = module.Weights("o_proj", module.hidden_size, heads * value_dim, has_bias)};
  const int queries = heads * (key_dim + shared);
  if (config.Has("q_lora_rank")) {
    const int rank = config.Size("q_lora_rank", kMaxWidth);
    block.query.projection = module.Projection("q_a_proj", rank, has_bias);
    block.query_norm = {module.Values("q_a_layernorm.weight", rank), kLatentEpsilon};
    block.query_expansion = module.Weights("q_b_proj", queries, rank);
  } else {
    block.query.projection = module.Projection("q_proj", queries);
  }
  return block;
}

// Some settings have two names. The first in each Either is the one that published checkpoints use.
ExpertMixture ReadKimiExperts(const Module& module) {
  const Settings& config = module.config;
  constexpr std::string_view kScoringKey = "moe_router_activation_func";
  RefuseIf(config.Text(kScoringKey, "sigmoid") != "sigmoid", config, kScoringKey);
  const Routing routing = WithSigmoids(
      ReadSoftmaxRouting(config, config.Either("num_experts", "num_local_experts"), 256,
                         config.Either("num_experts_per_token", "num_experts_per_tok"), 8),
      config,
      {.normalizes = config.Either("moe_renormalize", "norm_topk_prob"),
       .groups = config.Either("num_expert_group", "n_group"),
       .default_scale = 2.446F});
  const int width = config.Size("moe_intermediate_size", kMaxWidth, 1024);
  const int shared =
      config.Size(config.Either("num_shared_experts", "n_shared_experts"), kMaxWidth / width, 1);
  return {.routing = routing,
          .router = module.Projection("gate", routing.experts),
          .bias = module.Values("gate.e_score_correction_bias", routing.experts),
          .experts =
              ReadExperts(module, {routing.experts, width, module.hidden_size}, {"w1", "w3", "w2"}),
          .shared = ReadSwiGluOfWidth(module / "shared_experts", shared * width)};
}

Block ReadKimiMlp(const Module& layer, bool dense) {
  // transformers may save either kind under either name.
  const std::string_view usual = dense ? "mlp" : "block_sparse_moe";
  const std::string_view other = dense ? "block_sparse_moe" : "mlp";
  const Module module =
      layer / (layer.checkpoint.HasAnyUnder((layer / other).prefix) ? other : usual);
  return dense ? Block(ReadSwiGlu(module)) : Block(ReadKimiExperts(module));
}

ResidualStack ReadKimi(const Module& model) {
  using enum LayerType;
  const Settings& config = model.config;
  const float epsilon = Positive(config, "rms_norm_eps", 1e-5F);
  const Settings lists = config.Section("linear_attn_config");
  const std::vector<LayerType> types = LayerTypes(config, {kRecurrent, kAttention}, [&](int i) {
    const bool attends = lists.Has("full_attn_layers")
                             ? ListsLayer(lists, "full_attn_layers", i + 1)  // It counts from 1.
                             : i > 0 && i % 4 == 0;
    return attends ? kAttention : kRecurrent;
  });
  const std::vector<std::string> mlps = config.Texts("mlp_layer_types", kMaxLayers);

  ResidualStack stack;
  for (int i = 0; i < std::ssize(types); ++i) {
    const Module layer = model.Layer(i);
    stack.Add(i, layer.ReadNorm("input_layernorm", epsilon),
              {types[i] == kRecurrent ? Block(ReadKimiMixer(layer / "self_attn"))
                                      : Block(ReadKimiAttention(layer / "self_attn"))});
    const bool dense =
        i < std::ssize(mlps) ? mlps[i] != "sparse" : i < config.Number("first_k_dense_replace", 1);
    stack.Add(i, layer.ReadNorm("post_attention_layernorm", epsilon), {ReadKimiMlp(layer, dense)});
  }
  stack.final_norm = model.ReadNorm("norm", epsilon);
  stack.vocabulary = model.ReadVocabulary("embed_tokens", IsTied(model));
  return stack;
}

}  // namespace

const Architecture kKimiLinear = {.read_model = ReadKimi,
                                  .default_positions = 1048576,
                                  .positions_key = "model_max_length",
                                  .read_mixer = ReadKimiMixer,
                                  .mixer_name = "self_attn",
                                  .mixer_tensor = "b_proj.weight"};

}  // namespace rondo
