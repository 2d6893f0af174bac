#include "server/model/block_readers.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "kernels/round_up.h"

namespace rondo {

void SplitRows(const Linear& rows, Linear Feature::* part,
               std::initializer_list<std::pair<Feature*, int>> shares) {
  int first = 0;
  for (const auto& [feature, count] : shares) {
    (feature->*part).Append(rows.Rows(first, count));
    first += count;
  }
}

int KeyWidth(const OperatorSpec& spec) { return spec.key_heads * spec.key_dim; }
int ValueWidth(const OperatorSpec& spec) { return spec.value_heads * spec.value_dim; }

void SplitQkvRows(const Linear& rows, Linear Feature::* part, Mixer& mixer) {
  const int keys = KeyWidth(mixer.op.spec);
  SplitRows(rows, part,
            {{&mixer.query, keys}, {&mixer.key, keys}, {&mixer.value, ValueWidth(mixer.op.spec)}});
}

void ReadQkv(const Module& module, int taps, Mixer& mixer) {
  const int keys = KeyWidth(mixer.op.spec);
  const int values = ValueWidth(mixer.op.spec);
  mixer.query.projection = module.Projection("q_proj", keys);
  mixer.key.projection = module.Projection("k_proj", keys);
  mixer.value.projection = module.Projection("v_proj", values);

  const int channels = 2 * keys + values;
  Linear filters;
  if (module.Has("conv1d.weight")) {
    filters = module.Filters("conv1d", channels, taps);
  } else {
    // transformers joins the three as it loads them, and saves them as thirds, whatever their
    // sizes.
    const int third = CeilDiv(channels, 3);
    const int first = module.RowsOf("q_conv1d.weight") == third ? third : keys;
    filters = module.Filters("q_conv1d", first, taps);
    filters.Append(module.Filters("k_conv1d", first, taps));
    filters.Append(module.Filters("v_conv1d", std::max(channels - 2 * first, 1), taps));
  }
  SplitQkvRows(filters, &Feature::filters, mixer);
}

Modulate HeadNorm(const OperatorSpec& spec, const std::vector<float>& weight, float epsilon) {
  return {
      .norm = GateNorm::kBeforeGate, .group = spec.value_dim, .weight = weight, .epsilon = epsilon};
}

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
  SplitRows(module.Projection("in_proj", 2 * inner + 2 * keys + spec.value_heads,
                              settings.has_input_bias),
            &Feature::projection,
            {{&mixer.output_gate, inner},
             {&mixer.value, inner},
             {&mixer.key, keys},
             {&mixer.query, keys},
             {&mixer.gate, spec.value_heads}});
  SplitRows(module.Filters("conv1d", inner + 2 * keys, settings.taps, settings.has_conv_bias),
            &Feature::filters, {{&mixer.value, inner}, {&mixer.key, keys}, {&mixer.query, keys}});
  if (settings.norm != GateNorm::kNone) {
    mixer.modulate = {.norm = settings.norm,
                      .group = inner / spec.key_heads,
                      .weight = module.Values("norm.weight", inner),
                      .epsilon = settings.epsilon};
  }
  mixer.output = module.Weights("out_proj", module.hidden_size, inner, settings.has_output_bias);
  return mixer;
}

Mixer ReadDeltaNetMixer(const Module& module, const OperatorSpec& spec, int taps, bool has_gate,
                        float epsilon) {
  Mixer mixer = {.op = module.ReadOperator(spec)};
  ReadQkv(module, taps, mixer);
  mixer.gate.projection = module.Projection("a_proj", spec.value_heads);
  mixer.beta.projection = module.Projection("b_proj", spec.value_heads);
  if (has_gate) mixer.output_gate.projection = module.Projection("g_proj", ValueWidth(spec));
  mixer.modulate = HeadNorm(spec, module.Values("o_norm.weight", spec.value_dim), epsilon);
  mixer.output = module.Weights("o_proj", module.hidden_size, ValueWidth(spec));
  return mixer;
}

ResidualStack ReadMixerStack(const Module& model, Mixer (*read_mixer)(const Module&), float epsilon,
                             bool tied) {
  ResidualStack stack;
  for (int i = 0; i < NumLayers(model.config); ++i) {
    const Module layer = model.Layer(i);
    Mixer mixer = read_mixer(layer / "mixer");
    stack.Add(i, layer.ReadNorm("norm", epsilon), {std::move(mixer)});
  }
  stack.final_norm = model.ReadNorm("norm_f", epsilon);
  stack.vocabulary = model.ReadVocabulary("embeddings", tied);
  return stack;
}

AttentionSpec MakeAttentionSpec(const Settings& config, std::string_view key, int query_heads,
                                int key_heads, int head_dim) {
  if (head_dim < kMinAttentionDim || head_dim > kMaxAttentionDim ||
      head_dim % kAttentionDimMultiple != 0) {
    config.Refuse(key, absl::StrCat("gives attention heads of size ", head_dim,
                                    ", which is not a multiple of ", kAttentionDimMultiple,
                                    " from ", kMinAttentionDim, " to ", kMaxAttentionDim));
    head_dim = kMinAttentionDim;
  }
  return {.query_heads = query_heads,
          .key_heads = key_heads,
          .head_dim = head_dim,
          .scale = static_cast<float>(1 / std::sqrt(head_dim))};
}

AttentionSpec ReadAttentionSpec(const Module& module, std::optional<int> default_dim,
                                std::string_view dim_key) {
  const Settings& config = module.config;
  const int heads = config.Size("num_attention_heads", kMaxHeads);
  const int key_heads = SharedHeads(config, "num_key_value_heads", heads, heads);
  const int dim = config.Size(dim_key, kMaxWidth, default_dim.value_or(module.hidden_size / heads));
  return MakeAttentionSpec(config, config.Either(dim_key, "num_attention_heads"), heads, key_heads,
                           dim);
}

SelfAttention ReadSelfAttention(const Module& module, const AttentionSpec& spec,
                                const AttentionTensors& tensors) {
  const int dim = spec.head_dim;
  const int width = spec.query_heads * dim;
  const auto project = [&](const char* name, int rows) {
    return module.Projection(name, rows, tensors.has_input_bias);
  };
  SelfAttention block = {.attention = {.spec = spec}};
  if (tensors.has_gate) {
    const Linear both = project("q_proj", 2 * width);
    for (int first = 0; first < both.rows(); first += 2 * dim) {
      SplitRows(both.Rows(first, 2 * dim), &Feature::projection,
                {{&block.query, dim}, {&block.gate, dim}});
    }
  } else {
    block.query.projection = project("q_proj", width);
  }
  block.key.projection = project("k_proj", spec.key_heads * dim);
  block.value.projection = project("v_proj", spec.key_heads * dim);
  block.output = module.Weights(tensors.output, module.hidden_size, width, tensors.has_output_bias);
  // Older libraries saved the frequencies, which follow from the config.
  module.Ignore("rotary_emb.inv_freq");
  module.Ignore("rotary.inv_freq");
  return block;
}

Mlp ReadSwiGlu(const Module& module, bool has_bias) {
  return ReadSwiGluOfWidth(module, module.config.Size("intermediate_size", kMaxWidth), has_bias);
}

Mlp ReadSwiGluOfWidth(const Module& module, int width, bool has_bias) {
  RequireSilu(module.config, "hidden_act");
  return {.gate = {module.Projection("gate_proj", width, has_bias)},
          .up = {module.Projection("up_proj", width, has_bias)},
          .output = module.Weights("down_proj", module.hidden_size, width, has_bias)};
}

Mlp ReadFusedSwiGlu(const Module& module, int width, const std::string& gate_and_up,
                    const std::string& down) {
  RequireSilu(module.config, "hidden_act");
  const Linear both = module.Projection(gate_and_up, 2 * width);
  return {.gate = {both.Rows(0, width)},
          .up = {both.Rows(width, width)},
          .output = module.Weights(down, module.hidden_size, width)};
}

}  // namespace rondo
