// Granite 4.0, with or without Mamba-2 layers, and with or without experts.
//
//   h = embedding_multiplier * embedding
//   h += residual_multiplier * (mamba or self_attn)(input_layernorm(h))       in each layer
//   h += residual_multiplier * (shared_mlp + block_sparse_moe)(post_attention_layernorm(h))
//   logits = lm_head(norm(h)) / logits_scaling
#include <string>
#include <utility>
#include <vector>

#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/mixture.h"
#include "server/model/rotary.h"

namespace rondo {
namespace {

float GraniteEpsilon(const Settings& config) { return Positive(config, "rms_norm_eps", 1e-6F); }

Mixer ReadGraniteMixer(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  const int heads = config.Size("mamba_n_heads", kMaxHeads);
  // `mamba_d_head` says the same, or "auto".
  const int head_dim = ExpandedDim(config, "mamba_expand", 2, 1.0 * module.hidden_size / heads);
  const bool has_bias = config.Flag("mamba_proj_bias", false);
  Mixer mixer = ReadMamba2Mixer(module, {.heads = heads,
                                         .head_dim = head_dim,
                                         .state_size = config.Size("mamba_d_state", kMaxHeadDim),
                                         .groups_key = "mamba_n_groups",
                                         .default_groups = 1,
                                         .taps = Taps(config, "mamba_d_conv"),
                                         .has_input_bias = has_bias,
                                         .has_output_bias = has_bias,
                                         .has_conv_bias = config.Flag("mamba_conv_bias", true),
                                         .epsilon = GraniteEpsilon(config)});
  mixer.fingerprint_overrides = {{"norm_group", heads * head_dim}};
  return mixer;
}

SelfAttention ReadGraniteAttention(const Module& module) {
  const Settings& config = module.config;
  AttentionSpec spec = ReadAttentionSpec(module);
  spec.scale = Positive(config, "attention_multiplier", 1);
  SelfAttention block = ReadSelfAttention(module, spec, {config.Flag("attention_bias", false)});
  const std::string positions = config.Text("position_embedding_type", "nope");
  RefuseIf(positions != "nope" && positions != "rope", config, "position_embedding_type");
  if (positions == "rope") block.attention.rotary = ReadRotary(config, spec.head_dim);
  return block;
}

Block ReadGraniteMlp(const Module& layer) {
  const Settings& config = layer.config;
  Mlp shared = ReadFusedSwiGlu(layer / "shared_mlp",
                               config.Size("shared_intermediate_size", kMaxWidth, 1024),
                               "input_linear", "output_linear");
  if (config.Number("num_local_experts", 8) == 0) return shared;

  const Module module = layer / "block_sparse_moe";
  const Routing routing =
      ReadSoftmaxRouting(config, "num_local_experts", 8, "num_experts_per_tok", 2);
  const ExpertShape shape = {routing.experts, config.Size("intermediate_size", kMaxWidth),
                             module.hidden_size};
  // As published, or as transformers names them in memory.
  const bool published = !module.checkpoint.HasAnyUnder(module.prefix + "experts.");
  return ExpertMixture{
      .routing = routing,
      .router = module.Projection(module.Has("router.weight") ? "router" : "router.layer",
                                  routing.experts),
      .experts = published ? ReadStackedExperts(module, shape, "input_linear.weight",
                                                "output_linear.weight")
                           : ReadExperts(module, shape),
      .shared = std::move(shared)};
}

ResidualStack ReadGranite(const Module& model) {
  using enum LayerType;
  const Settings& config = model.config;
  const float epsilon = GraniteEpsilon(config);
  const float scale = config.Number("residual_multiplier", 1);
  const std::vector<LayerType> types =
      LayerTypes(config, {kRecurrent, kAttention}, [](int) { return kRecurrent; });

  ResidualStack stack;
  for (int i = 0; i < std::ssize(types); ++i) {
    const Module layer = model.Layer(i);
    stack.Add(i, layer.ReadNorm("input_layernorm", epsilon),
              {types[i] == kRecurrent ? Block(ReadGraniteMixer(layer / "mamba"))
                                      : Block(ReadGraniteAttention(layer / "self_attn")),
               scale});
    stack.Add(i, layer.ReadNorm("post_attention_layernorm", epsilon),
              {ReadGraniteMlp(layer), scale});
  }
  stack.final_norm = model.ReadNorm("norm", epsilon);
  stack.vocabulary = model.ReadVocabulary("embed_tokens", IsTied(model));
  stack.vocabulary.embedding_scale = config.Number("embedding_multiplier", 1);
  stack.vocabulary.logit_scale = 1 / Positive(config, "logits_scaling", 1);
  return stack;
}

}  // namespace

const Architecture kGranite = {
    .read_model = ReadGranite, .read_mixer = ReadGraniteMixer, .mixer_name = "mamba"};

}  // namespace rondo
