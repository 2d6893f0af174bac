// Mamba-1 and Falcon-Mamba, as transformers saves them. Each layer is
//
//   x, z = in_proj(norm(h))
//   x = silu(conv1d(x))
//   t, B, C = x_proj(x)        Falcon-Mamba normalises each of these, with no weight
//   h += out_proj(scan(C, B, x, dt_proj(t)) * silu(z))
#include <algorithm>
#include <vector>

#include "kernels/round_up.h"
#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"

namespace rondo {
namespace {

// Falcon-Mamba's configs have an `expand` that does not agree with their `intermediate_size`.
int ReadChannels(const Module& module) {
  const Settings& config = module.config;
  if (config.Has("intermediate_size")) return config.Size("intermediate_size", kMaxScanRows);
  constexpr int kMaxExpand = 64;
  return std::min(config.Size("expand", kMaxExpand, 2) * module.hidden_size, kMaxScanRows);
}

int ReadStepRank(const Module& module) {
  constexpr int kHiddenPerRank = 16;
  const int automatic = CeilDiv(module.hidden_size, kHiddenPerRank);
  if (module.config.IsText("time_step_rank", "auto")) return automatic;
  return module.config.Size("time_step_rank", kMaxWidth, automatic);
}

Mixer ReadMambaMixer(const Module& module) {
  const Settings& config = module.config;
  RequireSilu(config, "hidden_act");
  const int channels = ReadChannels(module);
  const int rank = ReadStepRank(module);
  const int state_size = config.Size("state_size", kMaxHeadDim, 16);
  const bool has_bias = config.Flag("use_bias", false);

  Mixer mixer = {.op = {.spec = {.family = Family::kMamba1,
                                 .key_heads = 1,
                                 .value_heads = 1,
                                 .key_dim = state_size,
                                 .value_dim = channels},
                        .parameters = {.a_log = module.LogRates("A_log", {channels, state_size}),
                                       .dt_bias = module.Values("dt_proj.bias", channels),
                                       .d = module.Values("D", channels)}},
                 .selects_by_value = true};
  SplitRows(module.Projection("in_proj", 2 * channels, has_bias), &Feature::projection,
            {{&mixer.value, channels}, {&mixer.output_gate, channels}});
  mixer.value.filters = module.Filters("conv1d", channels, Taps(config, "conv_kernel"),
                                       config.Flag("use_conv_bias", true));
  SplitRows(module.Weights("x_proj", rank + 2 * state_size, channels), &Feature::projection,
            {{&mixer.gate, rank}, {&mixer.key, state_size}, {&mixer.query, state_size}});
  mixer.gate.expansion = module.Weights("dt_proj", channels, rank);
  mixer.output = module.Weights("out_proj", module.hidden_size, channels, has_bias);
  return mixer;
}

Mixer ReadFalconMambaMixer(const Module& module) {
  Mixer mixer = ReadMambaMixer(module);
  const float epsilon = Positive(module.config, "mixer_rms_eps", 1e-6F);
  for (Feature* feature : {&mixer.gate, &mixer.key, &mixer.query}) {
    feature->norm = {std::vector<float>(feature->projection.rows(), 1), epsilon};
  }
  return mixer;
}

template <Mixer (*ReadMixer)(const Module&)>
ResidualStack ReadMamba(const Module& model) {
  return ReadMixerStack(model, ReadMixer, Positive(model.config, "layer_norm_epsilon", 1e-5F),
                        IsTied(model, /*fallback=*/true));
}

}  // namespace

const Architecture kMamba = {.read_model = ReadMamba<ReadMambaMixer>,
                             .root = "backbone.",
                             .read_mixer = ReadMambaMixer,
                             .mixer_name = "mixer"};

const Architecture kFalconMamba = {.read_model = ReadMamba<ReadFalconMambaMixer>,
                                   .root = "backbone.",
                                   .read_mixer = ReadFalconMambaMixer,
                                   .mixer_name = "mixer"};

}  // namespace rondo
