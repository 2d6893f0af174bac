// Nemotron-H. A layer is one step, whose "mixer" is Mamba-2, attention with no rotation, an MLP or
// a mixture of experts:
//
//   h += mixer(norm(h))
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/mixture.h"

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

Mlp ReadNemotronMlp(const Module& module, std::string_view width_key) {
  const Settings& config = module.config;
  RefuseIf(config.Text("mlp_hidden_act", "relu2") != "relu2", config, "mlp_hidden_act");
  const int width = config.Size(width_key, kMaxWidth);
  const bool has_bias = config.Flag("mlp_bias", false);
  return {.up = {module.Projection("up_proj", width, has_bias)},
          .output = module.Weights("down_proj", module.hidden_size, width, has_bias)};
}

ExpertMixture ReadNemotronExperts(const Module& module) {
  const Settings& config = module.config;
  const std::string_view experts_key = config.Either("num_local_experts", "n_routed_experts");
  const Routing routing = WithSigmoids(
      ReadSoftmaxRouting(config, experts_key, 8, "num_experts_per_tok", 2), config, {});
  const int columns = config.Size("moe_latent_size", kMaxWidth, module.hidden_size);
  ExpertMixture mixture = {
      .routing = routing,
      .router = module.Projection("gate", routing.experts),
      .bias = module.Values("gate.e_score_correction_bias", routing.experts),
      .experts = ReadExperts(module, {.count = routing.experts,
                                      .width = config.Size("moe_intermediate_size", kMaxWidth),
                                      .columns = columns,
                                      .gated = false}),
      .shared = ReadNemotronMlp(module / "shared_experts", "moe_shared_expert_intermediate_size")};
  if (config.Has("moe_latent_size")) {
    const bool has_bias = config.Flag("mlp_bias", false);
    mixture.input = module.Projection("fc1_latent_proj", columns, has_bias);
    mixture.output = module.Weights("fc2_latent_proj", module.hidden_size, columns, has_bias);
  }
  return mixture;
}

Block ReadNemotronBlock(const Module& module, LayerType type) {
  const Settings& config = module.config;
  if (type == LayerType::kRecurrent) return ReadNemotronMixer(module);
  if (type == LayerType::kAttention) {
    const std::string_view dim_key = config.Either("head_dim", "attention_head_dim");
    return ReadSelfAttention(module, ReadAttentionSpec(module, 128, dim_key));
  }
  if (type == LayerType::kExperts) return ReadNemotronExperts(module);
  return ReadNemotronMlp(module, "intermediate_size");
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
