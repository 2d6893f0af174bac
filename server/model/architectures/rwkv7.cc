// RWKV-7, as flash-linear-attention saves it. Every norm is a layer norm, and each layer is
//
//   h += attn(attn_norm(h))
//   h += ffn.value(relu(ffn.key(shift(ffn_norm(h))))²)
//
// where shift(x) moves each channel of x part of the way to the token before. See TimeMix for attn.
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "kernels/round_up.h"
#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"

namespace rondo {
namespace {

float Rwkv7Epsilon(const Settings& config) { return Positive(config, "norm_eps", 1e-5F); }

Norm ReadLayerNorm(const Module& module, const std::string& name) {
  Norm norm = module.ReadNorm(name, Rwkv7Epsilon(module.config));
  norm.bias = module.config.Flag("norm_bias", true)
                  ? module.Values(name + ".bias", module.hidden_size)
                  : std::vector<float>(module.hidden_size);
  return norm;
}

OperatorSpec ReadRwkv7Spec(const Module& module) {
  const Settings& config = module.config;
  const int width = module.hidden_size;
  const bool by_heads = config.IsNull("head_dim");
  const int dim = by_heads ? width / config.Size("num_heads", kMaxHeads)
                           : config.Size("head_dim", kMaxHeadDim, 64);
  if (dim < 1 || dim > kMaxHeadDim || width % dim != 0) {
    config.Refuse(by_heads ? "num_heads" : "head_dim", "must divide hidden_size into equal heads");
  }
  const int heads = std::max(width / std::max(dim, 1), 1);

  // A number, or one for each layer.
  const std::vector<float> widths = config.Numbers("value_dim");
  const float value_dim = (widths.empty() ? width : widths.front()) / static_cast<float>(heads);
  const int whole = static_cast<int>(std::clamp<float>(value_dim, 1, kMaxHeadDim));
  if (std::ranges::count(widths, whole * heads) != std::ssize(widths)) {
    config.Refuse("value_dim", "must be the same in all layers, and divide into equal heads");
  }
  return {.family = Family::kRwkv7,
          .key_heads = heads,
          .value_heads = heads,
          .key_dim = std::clamp(dim, 1, kMaxHeadDim),
          .value_dim = whole,
          .gate = Gate::kSigmoid};
}

// In the order of TimeMix::Input. Older files have them as the rows of one tensor.
void ReadShifts(const Module& module, TimeMix& block) {
  constexpr const char* kNames[] = {"x_r", "x_w", "x_k", "x_v", "x_a", "x_g"};
  const int64_t width = module.hidden_size;
  if (!module.Has("x_x")) {
    for (int i = 0; i < TimeMix::kNumInputs; ++i) {
      block.shifts[i] = module.Values(kNames[i], module.hidden_size);
    }
    return;
  }
  const std::vector<float> rows = module.ValuesOfShape("x_x", {TimeMix::kNumInputs, width});
  for (int64_t i = 0; i * width < std::ssize(rows); ++i) {
    block.shifts[i].assign(&rows[i * width], &rows[i * width] + width);
  }
}

TimeMix ReadTimeMix(const Module& module, bool is_first) {
  using enum Pointwise::Function;
  const Settings& config = module.config;
  const OperatorSpec spec = ReadRwkv7Spec(module);
  const int keys = KeyWidth(spec);
  const int values = ValueWidth(spec);
  const auto low_rank = [&](const std::string& letter, int rank, int width,
                            std::optional<Pointwise::Function> activation) {
    const Module lora = module / (letter + "_lora.lora");
    return Feature{.projection = lora.Projection("0", rank),
                   .activation = activation,
                   .expansion = lora.Weights("2", width, rank, /*has_bias=*/letter != "g")};
  };
  const auto rank = [&](const std::string& name, int usual) {
    return config.Size(name + "_low_rank_dim", kMaxWidth, usual);
  };

  TimeMix block = {.op = module.ReadOperator(spec),
                   .features = {Feature{module.Projection("r_proj", keys)},
                                low_rank("w", rank("decay", 64), keys, kTanh),
                                Feature{module.Projection("k_proj", keys)},
                                Feature{module.Projection("v_proj", values)},
                                low_rank("a", rank("a", 64), keys, std::nullopt),
                                low_rank("g", rank("gate", 128), values, kSigmoid)},
                   .head_norm = {.weight = module.Values("g_norm.weight", values),
                                 .epsilon = Rwkv7Epsilon(config) * static_cast<float>(spec.key_dim),
                                 .bias = module.Values("g_norm.bias", values)},
                   .bonus = module.ValuesOfShape("r_k", {spec.key_heads, spec.key_dim}),
                   .output = module.Weights("o_proj", module.hidden_size, values)};
  ReadShifts(module, block);
  if (!is_first) block.value_gate = low_rank("v", rank("v", 16), values, std::nullopt);
  return block;
}

Mlp ReadChannelMix(const Module& module) {
  const Settings& config = module.config;
  RefuseIf(config.Text("hidden_act", "sqrelu") != "sqrelu", config, "hidden_act");
  const double usual =
      std::clamp<double>(1.0 * module.hidden_size * config.Number("hidden_ratio", 4), 1, kMaxWidth);
  const int width =
      config.Size("intermediate_size", kMaxWidth, RoundUp(static_cast<int>(usual), 32));
  return {.up = {module.Projection("key", width)},
          .output = module.Weights("value", module.hidden_size, width),
          .shift = module.Values("x_k", module.hidden_size)};
}

ResidualStack ReadRwkv7(const Module& model) {
  const Settings& config = model.config;
  RefuseIf(config.Has("attn"), config, "attn");
  ResidualStack stack;
  if (config.Flag("norm_first", true))
    stack.embedding_norm = ReadLayerNorm(model.Layer(0), "pre_norm");
  for (int i = 0; i < NumLayers(config); ++i) {
    const Module layer = model.Layer(i);
    stack.Add(i, ReadLayerNorm(layer, "attn_norm"), {ReadTimeMix(layer / "attn", i == 0)});
    stack.Add(i, ReadLayerNorm(layer, "ffn_norm"), {ReadChannelMix(layer / "ffn")});
  }
  stack.final_norm = ReadLayerNorm(model, "norm");
  stack.vocabulary = model.ReadVocabulary("embeddings", IsTied(model));
  return stack;
}

}  // namespace

const Architecture kRwkv7 = {.read_model = ReadRwkv7};

}  // namespace rondo
