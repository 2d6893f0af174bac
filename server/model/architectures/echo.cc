// Echo-DSRN, as its authors' code saves it. Each block is
//
//   h += memories(norm_fast(h)) + attn(norm_fast(h))
//
// where attn has a sliding window. See DualMemory for the memories.
#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/gates.h"
#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"
#include "server/model/rotary.h"

namespace rondo {
namespace {

constexpr float kEchoEpsilon = 1e-6F;  // The authors fix it in their code.

DualMemory ReadDualMemory(const Module& block, int heads) {
  using enum Pointwise::Function;
  const Settings& config = block.config;
  const int width = block.hidden_size;
  const int slow = static_cast<int>(std::min<int64_t>(int64_t{width} * heads, kMaxWidth));
  const double usual =
      std::clamp<double>(1.0 * width * config.Number("mlp_ratio", 4), 1, kMaxWidth);
  const int inner = config.Size("intermediate_size", kMaxWidth, static_cast<int>(usual));
  const bool has_bias = config.Flag("mlp_bias", false);

  // Of PyTorch's GRU cell, only the first and the last third of the input's weights are used.
  Linear cell =
      block.checkpoint.ReadStacked(block.prefix + "gru_cell.weight_ih", 1, 3 * width, width)[0];
  cell.bias = block.Values("gru_cell.bias_ih", 3 * width);
  block.Ignore("gru_cell");

  DualMemory memory = {
      .fast_gate = {.projection = cell.Rows(0, width), .activation = kSigmoid},
      .fast_value = {.projection = cell.Rows(2 * width, width), .activation = kTanh},
      .prediction = {.projection = block.Projection("linear_pred", width)},
      .sensitivities = block.Values("surprise_lambda", slow),
      .slow_gate = {.projection = block.Projection("linear_gate", slow, /*has_bias=*/true)},
      .slow_value = {.projection = block.Projection("linear_memory", slow, /*has_bias=*/true)},
      .read = block.Weights("linear_read", width, slow),
      .norm = block.ReadNorm("norm_ff", kEchoEpsilon),
      .up = {.projection = block.Projection("mlp_up", inner, has_bias), .activation = kGelu},
      .output = block.Weights("mlp_down", width, inner, has_bias)};
  for (float& sensitivity : memory.sensitivities) sensitivity = Softplus(sensitivity);
  return memory;
}

SelfAttention ReadEchoAttention(const Module& module, int heads) {
  const Settings& config = module.config;
  const int width = module.hidden_size;
  if (width % heads != 0) config.Refuse("num_heads", "must divide hidden_size");
  AttentionSpec spec = MakeAttentionSpec(config, "num_heads", heads, heads, width / heads);
  spec.window =
      config.IsNull("window_size") ? 0 : config.Size("window_size", kMaxContextTokens, 128);

  SelfAttention block = {
      .attention = {.spec = spec,
                    .rotary = PlainRotary(Positive(config, "rope_theta", 1e4F), spec.head_dim)},
      .output = module.Projection("out_proj", width)};
  SplitRows(module.Projection("qkv_proj", 3 * width), &Feature::projection,
            {{&block.query, width}, {&block.key, width}, {&block.value, width}});
  return block;
}

ResidualStack ReadEcho(const Module& model) {
  const Settings& config = model.config;
  RefuseIf(!config.Flag("use_rmsnorm", true), config, "use_rmsnorm");
  RefuseIf(!config.Flag("use_hybrid_attention", true), config, "use_hybrid_attention");
  RefuseIf(config.Text("attention_masking", "causal") != "causal", config, "attention_masking");
  RefuseIf(config.Number("surprise_temperature_alpha", 0) > 0, config,
           "surprise_temperature_alpha");
  const int heads = config.Size("num_heads", kMaxHeads, 4);

  ResidualStack stack;
  for (int i = 0; i < config.Size(config.Either("num_layers", "num_hidden_layers"), kMaxLayers);
       ++i) {
    const Module block = model / absl::StrCat("blocks.", i);
    DualMemory memory = ReadDualMemory(block, heads);
    memory.attention = ReadEchoAttention(block / "attn", heads);
    stack.Add(i, block.ReadNorm("norm_fast", kEchoEpsilon), {std::move(memory)});
  }
  stack.final_norm = model.ReadNorm("final_norm", kEchoEpsilon);
  stack.vocabulary = model.ReadVocabulary("embedding", IsTied(model));
  return stack;
}

}  // namespace

// Its attention sees only a window, so the model itself sets no limit on the context.
const Architecture kEcho = {.read_model = ReadEcho, .default_positions = kMaxContextTokens};

}  // namespace rondo
