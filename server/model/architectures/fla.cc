// GatedDeltaNet and GLA of flash-linear-attention (FLA). Each layer is
//
//   h += attn(attn_norm(h))
//   h += mlp(mlp_norm(h))
//
// attn is the model's recurrent mixer, or softmax attention in the layers that the config's "attn"
// lists.
#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "kernels/round_up.h"
#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/rotary.h"

namespace rondo {
namespace {

float FlaEpsilon(const Settings& config) {
  return Positive(config, config.Either("norm_eps", "rms_norm_eps"), 1e-6F);
}

Mixer ReadFlaDeltaNetMixer(const Module& module) {
  const Settings& config = module.config;
  RefuseIf(!config.Flag("use_short_conv", true), config, "use_short_conv");
  const int heads = config.Size(config.Either("num_v_heads", "num_heads"), kMaxHeads);
  const int key_dim = config.Size("head_dim", kMaxHeadDim);
  const OperatorSpec spec = {.family = Family::kGdn,
                             .key_heads = SharedHeads(config, "num_heads", heads),
                             .value_heads = heads,
                             .key_dim = key_dim,
                             .value_dim = ExpandedDim(config, "expand_v", 2, key_dim),
                             .gate = Gate::kSoftplus,
                             .beta_scale = config.Flag("allow_neg_eigval", false) ? 2.0F : 1.0F};
  const bool has_gate = config.Flag("use_gate", true);
  Mixer mixer =
      ReadDeltaNetMixer(module, spec, Taps(config, "conv_size"), has_gate, FlaEpsilon(config));
  if (config.Text("output_gate_activation", "") == "sigmoid") {
    if (has_gate) mixer.modulate.activation = Activation::kSigmoid;
    mixer.fingerprint_overrides = {{"sigmoid_gate", std::nullopt}};
  } else {
    RequireSilu(config, "output_gate_activation");
  }
  module.Ignore("D");  // Early versions saved it, and never used it.
  return mixer;
}

// LETTER_proj, and with any taps, LETTER_conv1d.
Feature ReadFeature(const Module& module, const std::string& letter, int width, int taps) {
  return {.projection = module.Projection(letter + "_proj", width),
          .filters = taps > 0 ? module.Filters(letter + "_conv1d", width, taps) : Linear()};
}

Linear RepeatHeads(const Linear& rows, int dim, int times) {
  if (times == 1) return rows;
  Linear repeated;
  for (int first = 0; first < rows.rows(); first += dim) {
    for (int i = 0; i < times; ++i) repeated.Append(rows.Rows(first, dim));
  }
  return repeated;
}

Mixer ReadGlaMixer(const Module& module) {
  // FLA fixes both in its code.
  constexpr int kGateRank = 16;
  constexpr float kGateScale = 1.0F / 16;

  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  RefuseIf(config.Has("feature_map"), config, "feature_map");
  RefuseIf(!config.Flag("elementwise_affine", true), config, "elementwise_affine");
  const int heads = config.Size("num_heads", kMaxHeads);
  const int kv_heads = SharedHeads(config, "num_kv_heads", heads, heads);
  const int key_dim = ExpandedDim(config, "expand_k", 0.5, 1.0 * module.hidden_size / heads);
  const int value_dim = ExpandedDim(config, "expand_v", 1, 1.0 * module.hidden_size / heads);
  const int taps = config.Flag("use_short_conv", false) ? Taps(config, "conv_size") : 0;
  const OperatorSpec spec = {.family = Family::kGla,
                             .key_heads = heads,
                             .value_heads = heads,
                             .key_dim = key_dim,
                             .value_dim = value_dim};
  // An operator can share a query among heads but not a value, so each head gets its own copy.
  const auto repeat = [&](const Linear& rows, int dim) {
    return RepeatHeads(rows, dim, heads / kv_heads);
  };
  const auto read_shared = [&](const std::string& letter, int dim) {
    const Feature shared = ReadFeature(module, letter, kv_heads * dim, taps);
    return Feature{.projection = repeat(shared.projection, dim),
                   .filters = repeat(shared.filters, dim)};
  };

  Mixer mixer = {.op = module.ReadOperator(spec),
                 .query = ReadFeature(module, "q", heads * key_dim, taps),
                 .key = read_shared("k", key_dim),
                 .value = read_shared("v", value_dim)};
  mixer.gate = {.projection = module.Projection("gk_proj.0", kGateRank),
                .expansion = repeat(
                    module.Weights("gk_proj.1", kv_heads * key_dim, kGateRank, true), key_dim)};
  mixer.gate_activation = {
      .scale = kGateScale,
      .least = config.Number("clamp_min", std::numeric_limits<float>::lowest())};
  if (mixer.gate_activation->least > 0) config.Refuse("clamp_min", "must not be positive");
  if (config.Flag("use_output_gate", true)) {
    mixer.output_gate.projection = module.Projection("g_proj", heads * value_dim);
  }
  const char* norm = module.Has("g_norm.weight") ? "g_norm.weight" : "g_norm_swish_gate.weight";
  mixer.modulate = HeadNorm(spec, module.Values(norm, value_dim), FlaEpsilon(config));
  mixer.output = module.Weights("o_proj", module.hidden_size, heads * value_dim);
  return mixer;
}

// `group` is one entry of the config's "attn".
SelfAttention ReadFlaAttention(const Module& module, const Settings& group) {
  const int heads = group.Size("num_heads", kMaxHeads);
  AttentionSpec spec =
      MakeAttentionSpec(group, "num_heads", heads, SharedHeads(group, "num_kv_heads", heads, heads),
                        module.hidden_size / heads);
  spec.window = group.Size("window_size", kMaxContextTokens, 0);
  SelfAttention block = ReadSelfAttention(module, spec,
                                          {.has_input_bias = group.Flag("qkv_bias", false),
                                           .has_output_bias = group.Flag("o_bias", false)});
  const int channels = group.Size("rotary_dim", spec.head_dim, spec.head_dim);
  if (channels % 2 != 0) group.Refuse("rotary_dim", "must be even");
  block.attention.rotary = PlainRotary(Positive(group, "rope_theta", 1e4F), channels);
  return block;
}

Mlp ReadFlaMlp(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  const double usual = std::clamp<double>(
      2.0 * module.hidden_size * config.Number("hidden_ratio", 4) / 3, 1, kMaxWidth);
  const int width =
      config.Size("intermediate_size", kMaxWidth, RoundUp(static_cast<int>(usual), 256));
  if (module.Has("gate_proj.weight") && !module.Has("up_proj.weight")) {
    return ReadFusedSwiGlu(module, width, "gate_proj", "down_proj");  // As older files have it.
  }
  return {.gate = {module.Projection("gate_proj", width)},
          .up = {module.Projection("up_proj", width)},
          .output = module.Weights("down_proj", module.hidden_size, width)};
}

ResidualStack ReadFla(const Module& model, Mixer (*read_mixer)(const Module&)) {
  const Settings& config = model.config;
  RefuseIf(config.Has("attnres_block_size"), config, "attnres_block_size");
  const float epsilon = FlaEpsilon(config);
  const std::vector<Settings> groups = config.Sections("attn", kMaxLayers);

  ResidualStack stack;
  for (int i = 0; i < NumLayers(config); ++i) {
    const Module layer = model.Layer(i);
    const auto group = std::ranges::find_if(
        groups, [&](const Settings& entry) { return ListsLayer(entry, "layers", i); });
    stack.Add(i, layer.ReadNorm("attn_norm", epsilon),
              {group == groups.end() ? Block(read_mixer(layer / "attn"))
                                     : Block(ReadFlaAttention(layer / "attn", *group))});
    stack.Add(i, layer.ReadNorm("mlp_norm", epsilon), {ReadFlaMlp(layer / "mlp")});
  }
  stack.final_norm = model.ReadNorm("norm", epsilon);
  stack.vocabulary = model.ReadVocabulary("embeddings", IsTied(model));
  return stack;
}

}  // namespace

const Architecture kFlaGatedDeltaNet = {
    .read_model = [](const Module& model) { return ReadFla(model, ReadFlaDeltaNetMixer); },
    .read_mixer = ReadFlaDeltaNetMixer,
    .mixer_name = "attn"};
const Architecture kFlaGla = {
    .read_model = [](const Module& model) { return ReadFla(model, ReadGlaMixer); },
    .read_mixer = ReadGlaMixer,
    .mixer_name = "attn",
    .mixer_tensor = "gk_proj.0.weight"};

}  // namespace rondo
