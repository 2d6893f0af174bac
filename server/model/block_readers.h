// Reads the blocks that several architectures share, under their usual names. As in module.h,
// errors go to the checkpoint's status.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/model/blocks.h"
#include "server/model/module.h"

namespace rondo {

// Splits a fused tensor. Each feature in turn takes its count of `rows`, which are appended to its
// `part`.
void SplitRows(const Linear& rows, Linear Feature::* part,
               std::initializer_list<std::pair<Feature*, int>> shares);

// Recurrent mixers

int KeyWidth(const OperatorSpec& spec);
int ValueWidth(const OperatorSpec& spec);

// Calls SplitRows for rows that hold all queries, then all keys, then all values.
void SplitQkvRows(const Linear& rows, Linear Feature::* part, Mixer& mixer);

// q_proj, k_proj and v_proj. Their filters are q_conv1d and so on, or joined as conv1d.
void ReadQkv(const Module& module, int taps, Mixer& mixer);

// A norm of each head, with a weight that all heads share, and then the gate.
Modulate HeadNorm(const OperatorSpec& spec, const std::vector<float>& weight, float epsilon);

struct Mamba2Settings {
  int heads;
  int head_dim;
  int state_size;
  std::string_view groups_key;
  int default_groups;
  int taps;
  bool has_input_bias;
  bool has_output_bias;
  bool has_conv_bias;
  float epsilon;
  std::string_view step_limit_key = "time_step_limit";
  GateNorm norm = GateNorm::kAfterGate;  // Of each group.
};

Mixer ReadMamba2Mixer(const Module& module, const Mamba2Settings& settings);

// Reads a mixer whose tensors are named as in FLA's GatedDeltaNet.
Mixer ReadDeltaNetMixer(const Module& module, const OperatorSpec& spec, int taps, bool has_gate,
                        float epsilon);

// Mamba's wiring: each layer is h += mixer(norm(h)), and norm_f comes last.
ResidualStack ReadMixerStack(const Module& model, Mixer (*read_mixer)(const Module&), float epsilon,
                             bool tied);

// Attention

// Refuses a head size that no kernel takes. The error names `key`, the setting that gave it.
AttentionSpec MakeAttentionSpec(const Settings& config, std::string_view key, int query_heads,
                                int key_heads, int head_dim);

// Reads the head counts and the head size from the config's usual keys. Without `default_dim`, the
// heads by default divide the hidden size.
AttentionSpec ReadAttentionSpec(const Module& module, std::optional<int> default_dim = std::nullopt,
                                std::string_view dim_key = "head_dim");

struct AttentionTensors {
  bool has_input_bias = false;
  bool has_output_bias = has_input_bias;
  bool has_gate = false;  // In q_proj, where each head's query is followed by its gate.
  std::string output = "o_proj";
};

// The projections alone: norms and rotation are the caller's to add.
SelfAttention ReadSelfAttention(const Module& module, const AttentionSpec& spec,
                                const AttentionTensors& tensors = {});

// MLPs

// gate_proj, up_proj and down_proj, of `intermediate_size` or of another width.
Mlp ReadSwiGlu(const Module& module, bool has_bias = false);
Mlp ReadSwiGluOfWidth(const Module& module, int width, bool has_bias = false);

// For one tensor that has gate_proj's rows and then up_proj's.
Mlp ReadFusedSwiGlu(const Module& module, int width, const std::string& gate_and_up,
                    const std::string& down);

}  // namespace rondo
