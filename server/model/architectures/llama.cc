// Llama and Qwen3, which have only attention. Each layer is
//
//   h += self_attn(input_layernorm(h))
//   h += mlp(post_attention_layernorm(h))
//
// Qwen3 also normalises each head's query and key, and its later layers may have a window.
#include <vector>

#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/rotary.h"

namespace rondo {
namespace {

float LlamaEpsilon(const Settings& config) { return Positive(config, "rms_norm_eps", 1e-6F); }

SelfAttention ReadRotatedAttention(const Module& module, const AttentionSpec& spec) {
  SelfAttention block =
      ReadSelfAttention(module, spec, {module.config.Flag("attention_bias", false)});
  block.attention.rotary = ReadRotary(module.config, spec.head_dim);
  return block;
}

// read_attention(module, layer) is all that the two differ in.
ResidualStack ReadTransformer(const Module& model, const auto& read_attention) {
  const Settings& config = model.config;
  const float epsilon = LlamaEpsilon(config);
  ResidualStack stack;
  for (int i = 0; i < NumLayers(config); ++i) {
    const Module layer = model.Layer(i);
    stack.Add(i, layer.ReadNorm("input_layernorm", epsilon),
              {read_attention(layer / "self_attn", i)});
    stack.Add(i, layer.ReadNorm("post_attention_layernorm", epsilon),
              {ReadSwiGlu(layer / "mlp", config.Flag("mlp_bias", false))});
  }
  stack.final_norm = model.ReadNorm("norm", epsilon);
  stack.vocabulary = model.ReadVocabulary("embed_tokens", IsTied(model));
  return stack;
}

ResidualStack ReadLlama(const Module& model) {
  return ReadTransformer(model, [](const Module& module, int /*layer*/) {
    return ReadRotatedAttention(module, ReadAttentionSpec(module));
  });
}

ResidualStack ReadQwen3(const Module& model) {
  using enum LayerType;
  const Settings& config = model.config;
  const bool slides = config.Flag("use_sliding_window", false) && !config.IsNull("sliding_window");
  const int window = slides ? config.Size("sliding_window", kMaxContextTokens, 4096) : 0;
  const std::vector<LayerType> types = LayerTypes(config, {kAttention, kWindow}, [&](int i) {
    return slides && static_cast<float>(i) >= config.Number("max_window_layers", 28) ? kWindow
                                                                                     : kAttention;
  });
  return ReadTransformer(model, [&](const Module& module, int layer) {
    AttentionSpec spec = ReadAttentionSpec(module, 128);
    if (types[layer] == kWindow) {
      if (!slides) config.Refuse("layer_types", "has sliding_attention, but no window is in use");
      spec.window = window;
    }
    SelfAttention block = ReadRotatedAttention(module, spec);
    block.attention.query_norm = module.Values("q_norm.weight", spec.head_dim);
    block.attention.key_norm = module.Values("k_norm.weight", spec.head_dim);
    block.attention.epsilon = LlamaEpsilon(config);
    return block;
  });
}

}  // namespace

const Architecture kLlama = {.read_model = ReadLlama};
const Architecture kQwen3 = {.read_model = ReadQwen3, .default_positions = 32768};

}  // namespace rondo
