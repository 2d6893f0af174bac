// Nemotron-H. A layer is one step, whose "mixer" is Mamba-2, attention with no rotation, or an MLP:
//
//   h += mixer(norm(h))
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"

namespace rondo {
namespace {

float NemotronEpsilon(const Settings& config) {
  return Positive(config, "layer_norm_epsilon", 1e-5F);
}

// Older configs give a letter for each layer.
std::vector<LayerType> NemotronLayers(const Settings& config) {
  using enum LayerType;
  std::string_view key = config.Either("layers_block_type", "layer_types");
  std::vector<LayerType> types;
  if (config.Has(key)) {
    types = ListLayerTypes(config, key, {kRecurrent, kAttention, kMlp, kExperts});
  } else {
    key = "hybrid_override_pattern";
    for (const char letter : config.Text(key)) {
      constexpr LayerType kTypes[] = {kRecurrent, kAttention, kMlp, kExperts};
      const size_t index = std::string_view("M*-E").find(letter);
      if (index == std::string_view::npos || types.size() == kMaxLayers) {
        config.Refuse(key, absl::StrCat("must be at most ", kMaxLayers, " of M, *, - and E"));
        return {};
      }
      types.push_back(kTypes[index]);
    }
  }
  if (types.empty()) config.Refuse(key, "lists no layers");
  for (const LayerType type : types) RefuseExpertsIf(type == kExperts, config, key);
  return types;
}

Mixer ReadNemotronMixer(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "mamba_hidden_act");
  const bool has_bias = config.Flag("use_bias", false);
  return ReadMamba2Mixer(
      module,
      {.heads = config.Size("mamba_num_heads", kMaxHeads),
       .head_dim = config.Size("mamba_head_dim", kMaxHeadDim),
       .state_size = config.Size("ssm_state_size", kMaxHeadDim),
       .groups_key = config.Either("mamba_n_groups", "n_groups"),
       .default_groups = 8,
       .taps = Taps(config, config.Either("mamba_d_conv", "conv_kernel")),
       .has_input_bias = has_bias,
       .has_output_bias = has_bias,
       .has_conv_bias = config.Flag(config.Either("mamba_conv_bias", "use_conv_bias"), true),
       .epsilon = NemotronEpsilon(config),
       .step_limit_key = config.Either("mamba_dt_limit", "time_step_limit")});
}

Block ReadNemotronBlock(const Module& module, LayerType type) {
  const Settings& config = module.config;
  if (type == LayerType::kRecurrent) return ReadNemotronMixer(module);
  if (type == LayerType::kAttention) {
    const std::string_view dim_key = config.Either("head_dim", "attention_head_dim");
    return ReadSelfAttention(module, ReadAttentionSpec(module, 128, dim_key));
  }
  RefuseIf(config.Text("mlp_hidden_act", "relu2") != "relu2", config, "mlp_hidden_act");
  const int width = config.Size("intermediate_size", kMaxWidth);
  const bool has_bias = config.Flag("mlp_bias", false);
  return Mlp{.up = {module.Projection("up_proj", width, has_bias)},
             .output = module.Weights("down_proj", module.hidden_size, width, has_bias)};
}

ResidualStack ReadNemotron(const Module& model) {
  const float epsilon = NemotronEpsilon(model.config);
  const std::vector<LayerType> types = NemotronLayers(model.config);
  ResidualStack stack;
  for (int i = 0; i < std::ssize(types); ++i) {
    const Module layer = model.Layer(i);
    stack.Add(i, layer.ReadNorm("norm", epsilon), {ReadNemotronBlock(layer / "mixer", types[i])});
  }
  stack.final_norm = model.ReadNorm("norm_f", epsilon);
  stack.vocabulary = model.ReadVocabulary("embeddings", IsTied(model));
  model.checkpoint.Ignore("mtp");  // A head that drafts tokens.
  return stack;
}

}  // namespace

const Architecture kNemotronH = {.read_model = ReadNemotron,
                                 .root = "backbone.",
                                 .default_positions = 4096,
                                 .read_mixer = ReadNemotronMixer,
                                 .mixer_name = "mixer"};

}  // namespace rondo
