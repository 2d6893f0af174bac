// Mamba-2, as transformers or FLA saves it. Each layer is
//
//   h += mixer(norm(h))
#include <vector>

#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"

namespace rondo {
namespace {

float Mamba2Epsilon(const Settings& config) {
  return Positive(config, config.Either("norm_eps", "layer_norm_epsilon"), 1e-5F);
}

Mixer ReadPlainMamba2Mixer(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  RefuseIf(config.Flag("D_has_hdim", false), config, "D_has_hdim");

  // Only FLA has these keys, and only FLA obeys `norm_before_gate`. Codestral's config sets that,
  // although the model was trained with the gate first.
  const bool fla = config.Has("rmsnorm") || config.Has("dt_limit");
  GateNorm norm = GateNorm::kAfterGate;
  if (fla && config.Flag("norm_before_gate", false)) norm = GateNorm::kBeforeGate;
  if (!config.Flag("rmsnorm", true)) norm = GateNorm::kNone;

  const bool has_bias = config.Flag("use_bias", false);
  Mixer mixer =
      ReadMamba2Mixer(module, {.heads = config.Size("num_heads", kMaxHeads, 128),
                               .head_dim = config.Size("head_dim", kMaxHeadDim, 64),
                               .state_size = config.Size("state_size", kMaxHeadDim, 128),
                               .groups_key = "n_groups",
                               .default_groups = fla ? 1 : 8,
                               .taps = Taps(config, "conv_kernel"),
                               .has_input_bias = has_bias,
                               .has_output_bias = has_bias,
                               .has_conv_bias = config.Flag("use_conv_bias", true),
                               .epsilon = Mamba2Epsilon(config),
                               .step_limit_key = config.Either("dt_limit", "time_step_limit"),
                               .norm = norm});
  const std::vector<float> limit = config.Numbers("time_step_limit");
  mixer.fingerprint_overrides = {{"dt_min", limit.size() == 2 ? limit[0] : OperatorSpec().dt_min},
                                 {"dt_max", limit.size() == 2 ? limit[1] : OperatorSpec().dt_max},
                                 {"norm_epsilon", Positive(config, "layer_norm_epsilon", 1e-5F)},
                                 {"norm_before_gate", std::nullopt}};
  return mixer;
}

ResidualStack ReadMamba2(const Module& model) {
  return ReadMixerStack(model, ReadPlainMamba2Mixer, Mamba2Epsilon(model.config), IsTied(model));
}

}  // namespace

const Architecture kMamba2 = {.read_model = ReadMamba2,
                              .root = "backbone.",
                              .read_mixer = ReadPlainMamba2Mixer,
                              .mixer_name = "mixer"};

}  // namespace rondo
