// Falcon-H1. Each layer runs Mamba-2 and attention side by side, and nearly everything has a
// multiplier:
//
//   x = input_layernorm(h)
//   h += ssm_out * mamba(ssm_in * x) + attention_out * self_attn(attention_in * x)
//   h += mlp_multipliers[1] * feed_forward(pre_ff_layernorm(h))
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/rotary.h"

namespace rondo {
namespace {

float FalconEpsilon(const Settings& config) { return Positive(config, "rms_norm_eps", 1e-5F); }

std::vector<float> ReadMultipliers(const Settings& config, std::string_view key, size_t count) {
  std::vector<float> multipliers = config.Numbers(key);
  bool valid = !config.Has(key) || multipliers.size() == count;
  for (const float multiplier : multipliers) valid &= std::isfinite(multiplier);
  if (!valid) config.Refuse(key, absl::StrCat("must hold ", count, " finite numbers"));
  multipliers.resize(count, 1);
  return multipliers;
}

// Makes a feature of `after` * (weight · (`before` * x) + bias).
void ApplyMultipliers(Feature& feature, float before, float after = 1) {
  feature.scale = before * after;
  for (float& bias : feature.projection.bias) bias /= before;
}

Mixer ReadFalconMixer(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  const int heads = config.Size("mamba_n_heads", kMaxHeads);
  const int head_dim =
      config.IsNull("mamba_d_ssm")
          ? ExpandedDim(config, "mamba_expand", 2, 1.0 * module.hidden_size / heads)
          : ExpandedDim(config, "mamba_d_ssm", 1024, 1.0 / heads);
  GateNorm norm = GateNorm::kNone;
  if (config.Flag("mamba_rms_norm", false)) {
    norm =
        config.Flag("mamba_norm_before_gate", true) ? GateNorm::kBeforeGate : GateNorm::kAfterGate;
  }
  Mixer mixer = ReadMamba2Mixer(module, {.heads = heads,
                                         .head_dim = head_dim,
                                         .state_size = config.Size("mamba_d_state", kMaxHeadDim),
                                         .groups_key = "mamba_n_groups",
                                         .default_groups = 1,
                                         .taps = Taps(config, "mamba_d_conv"),
                                         .has_input_bias = config.Flag("mamba_proj_bias", false),
                                         .has_output_bias = config.Flag("projectors_bias", false),
                                         .has_conv_bias = config.Flag("mamba_conv_bias", true),
                                         .epsilon = FalconEpsilon(config),
                                         .norm = norm});
  const float before = Positive(config, "ssm_in_multiplier", 1);
  const std::vector<float> after = ReadMultipliers(config, "ssm_multipliers", 5);
  ApplyMultipliers(mixer.output_gate, before, after[0]);
  ApplyMultipliers(mixer.value, before, after[1]);
  ApplyMultipliers(mixer.key, before, after[2]);
  ApplyMultipliers(mixer.query, before, after[3]);
  ApplyMultipliers(mixer.gate, before, after[4]);
  return mixer;
}

SelfAttention ReadFalconAttention(const Module& module) {
  const Settings& config = module.config;
  AttentionSpec spec = ReadAttentionSpec(module);
  spec.scale *= Positive(config, "key_multiplier", 1);
  SelfAttention block = ReadSelfAttention(module, spec, {config.Flag("attention_bias", false)});
  block.attention.rotary = ReadRotary(config, spec.head_dim);
  for (Feature* feature : {&block.query, &block.key, &block.value}) {
    ApplyMultipliers(*feature, Positive(config, "attention_in_multiplier", 1));
  }
  return block;
}

ResidualStack ReadFalcon(const Module& model) {
  const Settings& config = model.config;
  const float epsilon = FalconEpsilon(config);
  const std::vector<float> mlp_scales = ReadMultipliers(config, "mlp_multipliers", 2);
  ResidualStack stack;
  for (int i = 0; i < NumLayers(config); ++i) {
    const Module layer = model.Layer(i);
    stack.steps.push_back(
        {i,
         layer.ReadNorm("input_layernorm", epsilon),
         {{ReadFalconMixer(layer / "mamba"), config.Number("ssm_out_multiplier", 1)},
          {ReadFalconAttention(layer / "self_attn"),
           config.Number("attention_out_multiplier", 1)}}});
    Mlp mlp = ReadSwiGlu(layer / "feed_forward", config.Flag("mlp_bias", false));
    mlp.gate.scale = mlp_scales[0];
    stack.Add(i, layer.ReadNorm("pre_ff_layernorm", epsilon), {std::move(mlp), mlp_scales[1]});
  }
  stack.final_norm = model.ReadNorm("final_layernorm", epsilon);
  stack.vocabulary = model.ReadVocabulary("embed_tokens", IsTied(model));
  stack.vocabulary.embedding_scale = config.Number("embedding_multiplier", 1);
  stack.vocabulary.logit_scale = Positive(config, "lm_head_multiplier", 1);
  return stack;
}

}  // namespace

const Architecture kFalconH1 = {.read_model = ReadFalcon,
                                .default_positions = 8192,
                                .read_mixer = ReadFalconMixer,
                                .mixer_name = "mamba"};

}  // namespace rondo
