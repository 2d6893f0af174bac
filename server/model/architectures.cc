#include "server/model/architectures.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "kernels/round_up.h"

namespace rondo {
namespace {

int KeyWidth(const OperatorSpec& spec) { return spec.key_heads * spec.key_dim; }
int ValueWidth(const OperatorSpec& spec) { return spec.value_heads * spec.value_dim; }

// A norm of each head, with a weight that all heads share, and then the gate.
Modulate HeadNorm(const OperatorSpec& spec, const std::vector<float>& weight, float epsilon) {
  Modulate modulate = {.norm = GateNorm::kBeforeGate, .group = spec.value_dim, .epsilon = epsilon};
  for (int head = 0; head < spec.value_heads; ++head) {
    modulate.weight.insert(modulate.weight.end(), weight.begin(), weight.end());
  }
  return modulate;
}

// Deals consecutive rows out to the features' `step`, after any that they have.
void Deal(const Linear& rows, Linear Feature::* step,
          std::initializer_list<std::pair<Feature*, int>> shares) {
  int first = 0;
  for (const auto& [feature, count] : shares) {
    (feature->*step).Append(rows.Rows(first, count));
    first += count;
  }
}

void DealQkv(const Linear& rows, Linear Feature::* step, Mixer& mixer) {
  const int keys = KeyWidth(mixer.op.spec);
  Deal(rows, step,
       {{&mixer.query, keys}, {&mixer.key, keys}, {&mixer.value, ValueWidth(mixer.op.spec)}});
}

// LETTER_proj, and with any taps, LETTER_conv1d.
Feature ReadFeature(const Module& module, const std::string& letter, int width, int taps) {
  return {.projection = module.Projection(letter + "_proj", width),
          .filters = taps > 0 ? module.Filters(letter + "_conv1d", width, taps) : Linear()};
}

void ReadQkv(const Module& module, int taps, Mixer& mixer) {
  mixer.query = ReadFeature(module, "q", KeyWidth(mixer.op.spec), taps);
  mixer.key = ReadFeature(module, "k", KeyWidth(mixer.op.spec), taps);
  mixer.value = ReadFeature(module, "v", ValueWidth(mixer.op.spec), taps);
}

// Mamba-2, alone and in hybrids

struct Mamba2Settings {
  int heads;
  int head_dim;
  int state_size;
  std::string_view groups_key;
  int default_groups;
  int taps;
  bool has_bias;
  bool has_conv_bias;
  float epsilon;
  std::string_view step_limit_key = "time_step_limit";
  bool norm_by_group = true;
};

Mixer ReadMamba2Mixer(const Module& module, const Mamba2Settings& settings) {
  const Settings& config = module.config;
  OperatorSpec spec = {.family = Family::kSsd,
                       .key_heads = SharedHeads(config, settings.groups_key, settings.heads,
                                                settings.default_groups),
                       .value_heads = settings.heads,
                       .key_dim = settings.state_size,
                       .value_dim = settings.head_dim};
  const std::vector<float> limit = config.Numbers(settings.step_limit_key);
  if (limit.size() == 2 && std::isfinite(limit[0]) && 0 <= limit[0] && limit[0] <= limit[1]) {
    spec.dt_min = limit[0];
    spec.dt_max = limit[1];
  } else if (!limit.empty()) {
    config.Refuse(settings.step_limit_key, "must be [least, most], with 0 <= least <= most");
  }

  const int inner = ValueWidth(spec);
  const int keys = KeyWidth(spec);
  Mixer mixer = {.op = module.ReadOperator(spec)};
  Deal(module.Projection("in_proj", 2 * inner + 2 * keys + spec.value_heads, settings.has_bias),
       &Feature::projection,
       {{&mixer.output_gate, inner},
        {&mixer.value, inner},
        {&mixer.key, keys},
        {&mixer.query, keys},
        {&mixer.gate, spec.value_heads}});
  Deal(module.Filters("conv1d", inner + 2 * keys, settings.taps, settings.has_conv_bias),
       &Feature::filters, {{&mixer.value, inner}, {&mixer.key, keys}, {&mixer.query, keys}});
  // Codestral's config says `norm_before_gate`, but it was trained with the gate first.
  mixer.modulate = {.norm = GateNorm::kAfterGate,
                    .group = settings.norm_by_group ? inner / spec.key_heads : inner,
                    .weight = module.Values("norm.weight", inner),
                    .epsilon = settings.epsilon};
  mixer.output = module.Weights("out_proj", module.hidden_size, inner, settings.has_bias);
  return mixer;
}

Mixer ReadMamba2(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  return ReadMamba2Mixer(module, {.heads = config.Size("num_heads", kMaxHeads, 128),
                                  .head_dim = config.Size("head_dim", kMaxHeadDim, 64),
                                  .state_size = config.Size("state_size", kMaxHeadDim, 128),
                                  .groups_key = "n_groups",
                                  .default_groups = 8,
                                  .taps = Taps(config, "conv_kernel"),
                                  .has_bias = config.Flag("use_bias", false),
                                  .has_conv_bias = config.Flag("use_conv_bias", true),
                                  .epsilon = Epsilon(config, "layer_norm_epsilon", 1e-5F)});
}

Mixer ReadNemotronH(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "mamba_hidden_act");
  return ReadMamba2Mixer(
      module,
      {.heads = config.Size("mamba_num_heads", kMaxHeads),
       .head_dim = config.Size("mamba_head_dim", kMaxHeadDim),
       .state_size = config.Size("ssm_state_size", kMaxHeadDim),
       .groups_key = config.Either("mamba_n_groups", "n_groups"),
       .default_groups = 8,
       .taps = Taps(config, config.Either("mamba_d_conv", "conv_kernel")),
       .has_bias = config.Flag("use_bias", false),
       .has_conv_bias = config.Flag(config.Either("mamba_conv_bias", "use_conv_bias"), true),
       .epsilon = Epsilon(config, "layer_norm_epsilon", 1e-5F),
       .step_limit_key = config.Either("mamba_dt_limit", "time_step_limit")});
}

Mixer ReadGranite(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  const int heads = config.Size("mamba_n_heads", kMaxHeads);
  // `mamba_d_head` says the same, or "auto".
  const int head_dim = ExpandedDim(config, "mamba_expand", 2, 1.0 * module.hidden_size / heads);
  return ReadMamba2Mixer(module, {.heads = heads,
                                  .head_dim = head_dim,
                                  .state_size = config.Size("mamba_d_state", kMaxHeadDim),
                                  .groups_key = "mamba_n_groups",
                                  .default_groups = 1,
                                  .taps = Taps(config, "mamba_d_conv"),
                                  .has_bias = config.Flag("mamba_proj_bias", false),
                                  .has_conv_bias = config.Flag("mamba_conv_bias", true),
                                  .epsilon = Epsilon(config, "rms_norm_eps", 1e-6F),
                                  .norm_by_group = false});
}

// Qwen's Gated DeltaNet

// All but the input projections.
Mixer ReadQwenMixer(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  const int heads = config.Size("linear_num_value_heads", kMaxHeads);
  const OperatorSpec spec = {.family = Family::kGdn,
                             .key_heads = SharedHeads(config, "linear_num_key_heads", heads),
                             .value_heads = heads,
                             .key_dim = config.Size("linear_key_head_dim", kMaxHeadDim),
                             .value_dim = config.Size("linear_value_head_dim", kMaxHeadDim),
                             .gate = Gate::kSoftplus};
  Mixer mixer = {.op = module.ReadOperator(spec)};
  DealQkv(module.Filters("conv1d", 2 * KeyWidth(spec) + ValueWidth(spec),
                         Taps(config, "linear_conv_kernel_dim")),
          &Feature::filters, mixer);
  mixer.modulate = HeadNorm(spec, module.Values("norm.weight", spec.value_dim),
                            Epsilon(config, "rms_norm_eps", 1e-6F));
  mixer.output = module.Weights("out_proj", module.hidden_size, ValueWidth(spec));
  return mixer;
}

// Its projections are interleaved: all the rows for one key head, then those for the next.
Mixer ReadQwen3Next(const Module& module) {
  Mixer mixer = ReadQwenMixer(module);
  const OperatorSpec& spec = mixer.op.spec;
  const int heads = spec.value_heads / spec.key_heads;
  const int values = heads * spec.value_dim;
  const int stride = 2 * spec.key_dim + 2 * values;
  const Linear qkvz = module.Projection("in_proj_qkvz", spec.key_heads * stride);
  const Linear ba = module.Projection("in_proj_ba", 2 * spec.value_heads);
  for (int head = 0; head < spec.key_heads; ++head) {
    Deal(qkvz.Rows(head * stride, stride), &Feature::projection,
         {{&mixer.query, spec.key_dim},
          {&mixer.key, spec.key_dim},
          {&mixer.value, values},
          {&mixer.output_gate, values}});
    Deal(ba.Rows(head * 2 * heads, 2 * heads), &Feature::projection,
         {{&mixer.beta, heads}, {&mixer.gate, heads}});
  }
  return mixer;
}

Mixer ReadQwen35(const Module& module) {
  Mixer mixer = ReadQwenMixer(module);
  const OperatorSpec& spec = mixer.op.spec;
  DealQkv(module.Projection("in_proj_qkv", 2 * KeyWidth(spec) + ValueWidth(spec)),
          &Feature::projection, mixer);
  mixer.gate.projection = module.Projection("in_proj_a", spec.value_heads);
  mixer.beta.projection = module.Projection("in_proj_b", spec.value_heads);
  mixer.output_gate.projection = module.Projection("in_proj_z", ValueWidth(spec));
  return mixer;
}

// Kimi Linear, as published or as transformers names it in memory

Mixer ReadKimiLinear(const Module& module) {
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
  const bool joined = module.Has("conv1d.weight");
  ReadQkv(module, joined ? 0 : taps, mixer);
  if (joined) DealQkv(module.Filters("conv1d", 3 * heads * dim, taps), &Feature::filters, mixer);
  mixer.gate = low_rank(forget_gate + "f");
  mixer.beta.projection = module.Projection("b_proj", heads);
  mixer.output_gate = low_rank("g");
  mixer.modulate = HeadNorm(spec, module.Values("o_norm.weight", dim),
                            Epsilon(module.config, "rms_norm_eps", 1e-5F));
  mixer.modulate.activation = Activation::kSigmoid;
  mixer.output = module.Weights("o_proj", module.hidden_size, heads * dim);
  return mixer;
}

// FLA's models

float FlaEpsilon(const Settings& config) {
  return Epsilon(config, config.Either("norm_eps", "rms_norm_eps"), 1e-6F);
}

Mixer ReadGatedDeltaNet(const Module& module) {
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
  Mixer mixer = {.op = module.ReadOperator(spec)};
  ReadQkv(module, Taps(config, "conv_size"), mixer);
  mixer.gate.projection = module.Projection("a_proj", heads);
  mixer.beta.projection = module.Projection("b_proj", heads);
  if (config.Flag("use_gate", true)) {
    mixer.output_gate.projection = module.Projection("g_proj", ValueWidth(spec));
  }
  mixer.modulate =
      HeadNorm(spec, module.Values("o_norm.weight", spec.value_dim), FlaEpsilon(config));
  mixer.output = module.Weights("o_proj", module.hidden_size, ValueWidth(spec));
  return mixer;
}

Linear RepeatHeads(const Linear& rows, int dim, int times) {
  if (times == 1) return rows;
  Linear repeated;
  for (int first = 0; first < rows.rows(); first += dim) {
    for (int i = 0; i < times; ++i) repeated.Append(rows.Rows(first, dim));
  }
  return repeated;
}

Mixer ReadGla(const Module& module) {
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

constexpr Architecture kArchitectures[] = {
    {"mamba2", "mixer", "A_log", ReadMamba2, Stack::kMamba},
    {"gated_deltanet", "attn", "A_log", ReadGatedDeltaNet, Stack::kFla},
    {"gla", "attn", "gk_proj.0.weight", ReadGla, Stack::kFla},
    {"nemotron_h", "mixer", "A_log", ReadNemotronH},
    {"granitemoehybrid", "mamba", "A_log", ReadGranite},
    {"qwen3_next", "linear_attn", "A_log", ReadQwen3Next},
    {"qwen3_5", "linear_attn", "A_log", ReadQwen35},
    {"qwen3_5_text", "linear_attn", "A_log", ReadQwen35},
    {"qwen3_5_moe", "linear_attn", "A_log", ReadQwen35},
    {"qwen3_5_moe_text", "linear_attn", "A_log", ReadQwen35},
    {"kimi_linear", "self_attn", "b_proj.weight", ReadKimiLinear},
};

}  // namespace

std::span<const Architecture> Architectures() { return kArchitectures; }

Mlp ReadFlaMlp(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  const double usual = std::clamp<double>(
      2.0 * module.hidden_size * config.Number("hidden_ratio", 4) / 3, 1, kMaxWidth);
  const int width =
      config.Size("intermediate_size", kMaxWidth, RoundUp(static_cast<int>(usual), 256));
  Mlp mlp = {.down = module.Weights("down_proj", module.hidden_size, width)};
  if (module.Has("up_proj.weight")) {
    mlp.gate = module.Projection("gate_proj", width);
    mlp.up = module.Projection("up_proj", width);
  } else {
    // Older files have both in one tensor.
    const Linear both = module.Projection("gate_proj", 2 * width);
    mlp.gate = both.Rows(0, width);
    mlp.up = both.Rows(width, width);
  }
  return mlp;
}

}  // namespace rondo
