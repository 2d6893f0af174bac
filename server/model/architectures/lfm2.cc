// LFM2, which has short convolutions in place of a recurrence. Each layer is
//
//   h += (conv or self_attn)(operator_norm(h))
//   h += feed_forward(ffn_norm(h))
//
// In lfm2_moe, feed_forward is a mixture of experts in all but the first few layers.
#include <vector>

#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/mixture.h"
#include "server/model/rotary.h"

namespace rondo {
namespace {

GatedConvolution ReadLfmConvolution(const Module& module) {
  const int width = module.hidden_size;
  const bool has_bias = module.config.Flag("conv_bias", false);
  GatedConvolution block = {
      .filters = module.Filters("conv", width, Taps(module.config, "conv_L_cache", 3), has_bias),
      .output = module.Projection("out_proj", width, has_bias)};
  SplitRows(module.Projection("in_proj", 3 * width, has_bias), &Feature::projection,
            {{&block.input_gate, width}, {&block.output_gate, width}, {&block.value, width}});
  return block;
}

SelfAttention ReadLfmAttention(const Module& module, float epsilon) {
  const AttentionSpec spec = ReadAttentionSpec(module);
  SelfAttention block = ReadSelfAttention(module, spec, {.output = "out_proj"});
  block.attention = {.spec = spec,
                     .query_norm = module.Values("q_layernorm.weight", spec.head_dim),
                     .key_norm = module.Values("k_layernorm.weight", spec.head_dim),
                     .epsilon = epsilon,
                     .rotary = ReadRotary(module.config, spec.head_dim, {.theta = 1e6F})};
  return block;
}

// The width depends on five keys of the config, so it is simpler to read it from the tensor.
Mlp ReadLfmMlp(const Module& module) {
  const int width = module.Has("w1.weight") ? module.RowsOf("w1.weight")
                                            : module.config.Size("intermediate_size", kMaxWidth, 1);
  return {.gate = {module.Projection("w1", width)},
          .up = {module.Projection("w3", width)},
          .output = module.Weights("w2", module.hidden_size, width)};
}

ExpertMixture ReadLfmExperts(const Module& module) {
  const Settings& config = module.config;
  const Routing routing =
      WithSigmoids(ReadSoftmaxRouting(config, "num_experts", 32, "num_experts_per_tok", 4), config,
                   {.epsilon = 1e-6F});
  const int width = config.Size("moe_intermediate_size", kMaxWidth, 1792);
  ExpertMixture mixture = {
      .routing = routing,
      .router = module.Projection("gate", routing.experts),
      .experts =
          ReadExperts(module, {routing.experts, width, module.hidden_size}, {"w1", "w3", "w2"})};
  if (config.Flag("use_expert_bias", true)) {
    mixture.bias = module.Values("expert_bias", routing.experts);
  }
  return mixture;
}

ResidualStack ReadLfmLayers(const Module& model, float dense_layers) {
  using enum LayerType;
  const Settings& config = model.config;
  const float epsilon = Positive(config, "norm_eps", 1e-5F);
  const std::vector<LayerType> types = LayerTypes(config, {kConvolution, kAttention}, [&](int i) {
    const bool attends = !config.Has("full_attn_idxs") || ListsLayer(config, "full_attn_idxs", i);
    return attends ? kAttention : kConvolution;
  });

  ResidualStack stack;
  for (int i = 0; i < std::ssize(types); ++i) {
    const Module layer = model.Layer(i);
    stack.Add(i, layer.ReadNorm("operator_norm", epsilon),
              {types[i] == kConvolution ? Block(ReadLfmConvolution(layer / "conv"))
                                        : Block(ReadLfmAttention(layer / "self_attn", epsilon))});
    const Module mlp = layer / "feed_forward";
    stack.Add(i, layer.ReadNorm("ffn_norm", epsilon),
              {i < dense_layers ? Block(ReadLfmMlp(mlp)) : Block(ReadLfmExperts(mlp))});
  }
  stack.final_norm = model.ReadNorm("embedding_norm", epsilon);
  stack.vocabulary =
      model.ReadVocabulary("embed_tokens", config.Flag("tie_embedding", IsTied(model, true)));
  return stack;
}

ResidualStack ReadLfm(const Module& model) { return ReadLfmLayers(model, kMaxLayers); }

ResidualStack ReadLfmMoe(const Module& model) {
  return ReadLfmLayers(model, model.config.Number("num_dense_layers", 2));
}

}  // namespace

const Architecture kLfm2 = {.read_model = ReadLfm, .default_positions = 128000};
const Architecture kLfm2Moe = {.read_model = ReadLfmMoe, .default_positions = 128000};

}  // namespace rondo
