// Granite 4.0, with or without Mamba-2 layers.
//
//   h = embedding_multiplier * embedding
//   h += residual_multiplier * (mamba or self_attn)(input_layernorm(h))       in each layer
//   h += residual_multiplier * shared_mlp(post_attention_layernorm(h))
//   logits = lm_head(norm(h)) / logits_scaling
#include <string>
#include <vector>

#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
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

ResidualStack ReadGranite(const Module& model) {
  using enum LayerType;
  const Settings& config = model.config;
  RefuseExpertsIf(config.Number("num_local_experts", 8) != 0, config, "num_local_experts");
  const float epsilon = GraniteEpsilon(config);
  const float scale = config.Number("residual_multiplier", 1);
  const int mlp_width = config.Size("shared_intermediate_size", kMaxWidth, 1024);
  const std::vector<LayerType> types =
      LayerTypes(config, {kRecurrent, kAttention}, [](int) { return kRecurrent; });

  ResidualStack stack;
  for (int i = 0; i < std::ssize(types); ++i) {
    const Module layer = model.Layer(i);
    stack.Add(i, layer.ReadNorm("input_layernorm", epsilon),
              {types[i] == kRecurrent ? Block(ReadGraniteMixer(layer / "mamba"))
                                      : Block(ReadGraniteAttention(layer / "self_attn")),
               scale});
    stack.Add(
        i, layer.ReadNorm("post_attention_layernorm", epsilon),
        {ReadFusedSwiGlu(layer / "shared_mlp", mlp_width, "input_linear", "output_linear"), scale});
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
