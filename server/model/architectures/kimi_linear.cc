// The mixer of Kimi Linear, as published or as transformers names it in memory.
#include <string>

#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"

namespace rondo {
namespace {

Mixer ReadKimiMixer(const Module& module) {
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
  ReadQkv(module, taps, mixer);
  mixer.gate = low_rank(forget_gate + "f");
  mixer.beta.projection = module.Projection("b_proj", heads);
  mixer.output_gate = low_rank("g");
  mixer.modulate = HeadNorm(spec, module.Values("o_norm.weight", dim),
                            Positive(module.config, "rms_norm_eps", 1e-5F));
  mixer.modulate.activation = Activation::kSigmoid;
  mixer.output = module.Weights("o_proj", module.hidden_size, heads * dim);
  return mixer;
}

}  // namespace

const Architecture kKimiLinear = {
    .read_mixer = ReadKimiMixer, .mixer_name = "self_attn", .mixer_tensor = "b_proj.weight"};

}  // namespace rondo
