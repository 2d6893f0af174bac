// Qwen3.5, whose types Qwen3.6 and Qwen3.8 reuse, and Qwen3-Next. Each layer is
//
//   h += (linear_attn or self_attn)(input_layernorm(h))
//   h += mlp(post_attention_layernorm(h))
//
// linear_attn is a Gated DeltaNet. Every norm outside it multiplies by 1 + weight. mlp is dense,
// or a mixture of experts with a gated shared one.
#include <string>
#include <vector>

#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/mixture.h"
#include "server/model/rotary.h"

namespace rondo {
namespace {

// All but the input projections.
Mixer ReadQwenMixer(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  RequireSilu(config, "output_gate_type");
  const int heads = config.Size("linear_num_value_heads", kMaxHeads);
  const OperatorSpec spec = {.family = Family::kGdn,
                             .key_heads = SharedHeads(config, "linear_num_key_heads", heads),
                             .value_heads = heads,
                             .key_dim = config.Size("linear_key_head_dim", kMaxHeadDim),
                             .value_dim = config.Size("linear_value_head_dim", kMaxHeadDim),
                             .gate = Gate::kSoftplus};
  Mixer mixer = {.op = module.ReadOperator(spec)};
  SplitQkvRows(module.Filters("conv1d", 2 * KeyWidth(spec) + ValueWidth(spec),
                              Taps(config, "linear_conv_kernel_dim")),
               &Feature::filters, mixer);
  mixer.modulate = HeadNorm(spec, module.Values("norm.weight", spec.value_dim),
                            Positive(config, "rms_norm_eps", 1e-6F));
  mixer.output = module.Weights("out_proj", module.hidden_size, ValueWidth(spec));
  return mixer;
}

// Its projections are interleaved: all the rows for one key head, then those for the next.
Mixer ReadQwen3NextMixer(const Module& module) {
  Mixer mixer = ReadQwenMixer(module);
  const OperatorSpec& spec = mixer.op.spec;
  const int heads = spec.heads_per_key_head();
  const int values = heads * spec.value_dim;
  const int stride = 2 * spec.key_dim + 2 * values;
  const Linear qkvz = module.Projection("in_proj_qkvz", spec.key_heads * stride);
  const Linear ba = module.Projection("in_proj_ba", 2 * spec.value_heads);
  for (int head = 0; head < spec.key_heads; ++head) {
    SplitRows(qkvz.Rows(head * stride, stride), &Feature::projection,
              {{&mixer.query, spec.key_dim},
               {&mixer.key, spec.key_dim},
               {&mixer.value, values},
               {&mixer.output_gate, values}});
    SplitRows(ba.Rows(head * 2 * heads, 2 * heads), &Feature::projection,
              {{&mixer.beta, heads}, {&mixer.gate, heads}});
  }
  return mixer;
}

Mixer ReadQwen35Mixer(const Module& module) {
  Mixer mixer = ReadQwenMixer(module);
  const OperatorSpec& spec = mixer.op.spec;
  SplitQkvRows(module.Projection("in_proj_qkv", 2 * KeyWidth(spec) + ValueWidth(spec)),
               &Feature::projection, mixer);
  mixer.gate.projection = module.Projection("in_proj_a", spec.value_heads);
  mixer.beta.projection = module.Projection("in_proj_b", spec.value_heads);
  mixer.output_gate.projection = module.Projection("in_proj_z", ValueWidth(spec));
  return mixer;
}

Norm ReadQwenNorm(const Module& module, const std::string& name, int size) {
  Norm norm = {module.Values(name + ".weight", size),
               Positive(module.config, "rms_norm_eps", 1e-6F)};
  for (float& weight : norm.weight) weight += 1;
  return norm;
}

SelfAttention ReadQwen35Attention(const Module& module) {
  const Settings& config = module.config;
  RefuseIf(!config.Flag("attn_output_gate", true), config, "attn_output_gate");
  const AttentionSpec spec = ReadAttentionSpec(module, 256);
  SelfAttention block = ReadSelfAttention(
      module, spec, {.has_input_bias = config.Flag("attention_bias", false), .has_gate = true});
  const Norm query_norm = ReadQwenNorm(module, "q_norm", spec.head_dim);
  block.attention = {.spec = spec,
                     .query_norm = query_norm.weight,
                     .key_norm = ReadQwenNorm(module, "k_norm", spec.head_dim).weight,
                     .epsilon = query_norm.epsilon,
                     .rotary = ReadRotary(config, spec.head_dim, {.partial_factor = 0.25F})};
  return block;
}

ExpertMixture ReadQwenExperts(const Module& module, int default_experts, int default_chosen) {
  const Settings& config = module.config;
  const Routing routing = ReadSoftmaxRouting(config, "num_experts", default_experts,
                                             "num_experts_per_tok", default_chosen);
  const int width = config.Size("moe_intermediate_size", kMaxWidth, 512);
  const int shared_width = config.Size("shared_expert_intermediate_size", kMaxWidth, 512);
  return {.routing = routing,
          .router = module.Projection("gate", routing.experts),
          .experts = ReadExperts(module, {routing.experts, width, module.hidden_size}),
          .shared = ReadSwiGluOfWidth(module / "shared_expert", shared_width),
          .shared_gate = module.Projection("shared_expert_gate", 1)};
}

// Reads the module "mlp" of a layer.
using QwenMlpReader = Block (*)(const Module& module, int layer);

Block ReadQwen35Mlp(const Module& module, int /*layer*/) { return ReadSwiGlu(module); }

Block ReadQwen35MoeMlp(const Module& module, int /*layer*/) {
  return ReadQwenExperts(module, 256, 8);
}

Block ReadQwen3NextMlp(const Module& module, int layer) {
  const Settings& config = module.config;
  if (ListsLayer(config, "mlp_only_layers", layer) || config.Number("num_experts", 1) == 0 ||
      (layer + 1) % config.Size("decoder_sparse_step", kMaxLayers, 1) != 0) {
    return ReadSwiGlu(module);
  }
  ExpertMixture mixture = ReadQwenExperts(module, 512, 10);
  mixture.routing.normalizes = config.Flag("norm_topk_prob", true);
  return mixture;
}

// Many checkpoints leave the head out, and keep its key in their config. The head is optional, so
// one of a kind that cannot run here is passed over too.
bool HasUsableMtpHead(const Module& model, const ResidualStack& stack) {
  const bool has_tensors = model.checkpoint.has_tensors();
  return model.config.Number("mtp_num_hidden_layers", has_tensors ? 1 : 0) == 1 &&
         (!has_tensors || model.checkpoint.Has("mtp.fc.weight")) &&
         stack.Find<SelfAttention>() != nullptr && model.hidden_size % kColumnAlignment == 0;
}

MtpBlocks ReadMtpHead(const Module& model, QwenMlpReader read_mlp) {
  const int size = model.hidden_size;
  const Module mtp = {model.checkpoint, model.config, "mtp.", size};
  const Module layer = mtp.Layer(0);
  Norm pair_norm = ReadQwenNorm(mtp, "pre_fc_norm_embedding", size);
  const std::vector<float> second = ReadQwenNorm(mtp, "pre_fc_norm_hidden", size).weight;
  pair_norm.weight.insert(pair_norm.weight.end(), second.begin(), second.end());
  return {.pair_norm = pair_norm,
          .join = mtp.Weights("fc", size, 2 * size),
          .steps = {{0,
                     ReadQwenNorm(layer, "input_layernorm", size),
                     {{ReadQwen35Attention(layer / "self_attn")}}},
                    {0,
                     ReadQwenNorm(layer, "post_attention_layernorm", size),
                     {{read_mlp(layer / "mlp", NumLayers(model.config))}}}},
          .final_norm = ReadQwenNorm(mtp, "norm", size)};
}

template <Mixer (*ReadMixer)(const Module&), QwenMlpReader ReadMlp>
ResidualStack ReadQwen(const Module& model) {
  using enum LayerType;
  const Settings& config = model.config;
  const std::vector<LayerType> types = LayerTypes(config, {kRecurrent, kAttention}, [&](int i) {
    const int interval = config.Size("full_attention_interval", kMaxLayers, 4);
    return (i + 1) % interval == 0 ? kAttention : kRecurrent;
  });

  ResidualStack stack;
  for (int i = 0; i < std::ssize(types); ++i) {
    const Module layer = model.Layer(i);
    stack.Add(i, ReadQwenNorm(layer, "input_layernorm", model.hidden_size),
              {types[i] == kRecurrent ? Block(ReadMixer(layer / "linear_attn"))
                                      : Block(ReadQwen35Attention(layer / "self_attn"))});
    stack.Add(i, ReadQwenNorm(layer, "post_attention_layernorm", model.hidden_size),
              {ReadMlp(layer / "mlp", i)});
  }
  stack.final_norm = ReadQwenNorm(model, "norm", model.hidden_size);
  stack.vocabulary = model.ReadVocabulary("embed_tokens", IsTied(model));
  model.checkpoint.Ignore("model.visual");
  if (HasUsableMtpHead(model, stack)) {
    stack.mtp = ReadMtpHead(model, ReadMlp);
  } else {
    model.checkpoint.Ignore("mtp");
  }
  return stack;
}

}  // namespace

const Architecture kQwen35 = {.read_model = ReadQwen<ReadQwen35Mixer, ReadQwen35Mlp>,
                              .default_positions = 32768,
                              .read_mixer = ReadQwen35Mixer,
                              .mixer_name = "linear_attn"};
const Architecture kQwen35Moe = {.read_model = ReadQwen<ReadQwen35Mixer, ReadQwen35MoeMlp>,
                                 .default_positions = 32768,
                                 .read_mixer = ReadQwen35Mixer,
                                 .mixer_name = "linear_attn"};
const Architecture kQwen3Next = {.read_model = ReadQwen<ReadQwen3NextMixer, ReadQwen3NextMlp>,
                                 .default_positions = 32768,
                                 .read_mixer = ReadQwen3NextMixer,
                                 .mixer_name = "linear_attn"};

}  // namespace rondo
