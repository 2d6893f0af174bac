// Olmo Hybrid. A Gated DeltaNet layer normalises the input of each branch, and an attention layer
// the output:
//
//   h += linear_attn(input_layernorm(h))        h += post_attention_layernorm(self_attn(h))
//   h += mlp(post_attention_layernorm(h))       h += post_feedforward_layernorm(mlp(h))
#include <algorithm>
#include <string>
#include <vector>

#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/rotary.h"

namespace rondo {
namespace {

Mixer ReadOlmoMixer(const Module& module) {
  constexpr float kEpsilon = 1e-5F;  // Whatever the config says.
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  const auto key_of = [&](const char* key) { return config.Either(key, "num_attention_heads"); };
  const int heads = config.Size(key_of("linear_num_value_heads"), kMaxHeads);
  const int key_heads = SharedHeads(config, key_of("linear_num_key_heads"), heads);
  const int usual_dim = std::clamp(3 * module.hidden_size / (4 * key_heads), 1, kMaxHeadDim);
  const int key_dim = config.Size("linear_key_head_dim", kMaxHeadDim, usual_dim);
  const OperatorSpec spec = {
      .family = Family::kGdn,
      .key_heads = key_heads,
      .value_heads = heads,
      .key_dim = key_dim,
      .value_dim =
          config.Size("linear_value_head_dim", kMaxHeadDim, std::min(2 * key_dim, kMaxHeadDim)),
      .gate = Gate::kSoftplus,
      .beta_scale = config.Flag("linear_allow_neg_eigval", true) ? 2.0F : 1.0F};
  return ReadDeltaNetMixer(module, spec, Taps(config, "linear_conv_kernel_dim"), /*has_gate=*/true,
                           kEpsilon);
}

SelfAttention ReadOlmoAttention(const Module& module, float epsilon) {
  const Settings& config = module.config;
  const AttentionSpec spec = ReadAttentionSpec(module);
  SelfAttention block = ReadSelfAttention(module, spec, {config.Flag("attention_bias", false)});
  block.query_norm = {module.Values("q_norm.weight", spec.query_heads * spec.head_dim), epsilon};
  block.key_norm = {module.Values("k_norm.weight", spec.key_heads * spec.head_dim), epsilon};
  if (!HasNullTheta(config)) block.attention.rotary = ReadRotary(config, spec.head_dim);
  return block;
}

ResidualStack ReadOlmo(const Module& model) {
  using enum LayerType;
  const Settings& config = model.config;
  const float epsilon = Positive(config, "rms_norm_eps", 1e-6F);
  // Every fourth layer attends, or in a shallower model the last.
  const int period = std::min(NumLayers(config), 4);
  const std::vector<LayerType> types = LayerTypes(config, {kRecurrent, kAttention}, [&](int i) {
    return (i + 1) % period == 0 ? kAttention : kRecurrent;
  });

  ResidualStack stack;
  for (int i = 0; i < std::ssize(types); ++i) {
    const Module layer = model.Layer(i);
    const auto norm = [&](const std::string& name, const std::string& older_name = "") {
      return layer.ReadNorm(layer.Has(older_name + ".weight") ? older_name : name, epsilon);
    };
    if (types[i] == kRecurrent) {
      stack.Add(i, norm("input_layernorm", "attention_layer_norm"),
                {ReadOlmoMixer(layer / "linear_attn")});
      stack.Add(i, norm("post_attention_layernorm", "feedforward_layer_norm"),
                {ReadSwiGlu(layer / "mlp")});
    } else {
      stack.Add(i, {},
                {.block = ReadOlmoAttention(layer / "self_attn", epsilon),
                 .output_norm = norm("post_attention_layernorm", "feedforward_layer_norm")});
      stack.Add(
          i, {},
          {.block = ReadSwiGlu(layer / "mlp"), .output_norm = norm("post_feedforward_layernorm")});
    }
  }
  stack.final_norm = model.ReadNorm("norm", epsilon);
  stack.vocabulary = model.ReadVocabulary("embed_tokens", IsTied(model));
  return stack;
}

}  // namespace

const Architecture kOlmoHybrid = {.read_model = ReadOlmo,
                                  .default_positions = 65536,
                                  .read_mixer = ReadOlmoMixer,
                                  .mixer_name = "linear_attn"};

}  // namespace rondo
