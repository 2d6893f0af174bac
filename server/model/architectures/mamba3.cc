// Mamba-3, as flash-linear-attention saves it. Each layer is
//
//   z, x, B, C, dt, A, trap, angles = in_proj(norm(h))
//   h += out_proj(mamba3(C_norm(C), B_norm(B), x, dt, trap, A, angles) * silu(z))
//
// with an optional norm of each head before the gate. In the multi-input form, mimo_z spreads z
// over the ranks, and mimo_o sums them.
#include <algorithm>
#include <string>
#include <vector>

#include "server/model/architectures/architectures.h"
#include "server/model/block_readers.h"

namespace rondo {
namespace {

OperatorSpec ReadMamba3Spec(const Module& module) {
  const Settings& config = module.config;
  const int dim = config.Size("head_dim", kMaxHeadDim, 64);
  const double inner = 1.0 * module.hidden_size * config.Number("expand", 2);
  const int heads = static_cast<int>(std::clamp<double>(inner / dim, 1, kMaxHeads));
  if (1.0 * heads * dim != inner) config.Refuse("expand", "must give a whole number of heads");

  const int state_size = config.Size("state_size", kMaxHeadDim, 128);
  const float fraction = config.Number("rope_fraction", 0.5F);
  if (fraction != 0.5F && fraction != 1) config.Refuse("rope_fraction", "must be 0.5 or 1");
  const int angles = state_size / (fraction == 1 ? 2 : 4);
  const bool is_mimo = config.Flag("is_mimo", false);
  if (angles == 0 || (is_mimo && state_size % 2 != 0)) {
    config.Refuse("state_size", "must have whole pairs of channels to turn");
  }
  const float floor = config.Number("A_floor", 1e-4F);
  if (floor < 0) config.Refuse("A_floor", "must not be negative");
  return {.family = Family::kMamba3,
          .key_heads = SharedHeads(config, "n_groups", heads, 1),
          .value_heads = heads,
          .key_dim = state_size,
          .value_dim = dim,
          .gate = Gate::kSoftplus,
          .angles = std::max(angles, 1),
          .mimo_rank = is_mimo ? config.Size("mimo_rank", kMaxMimoRank, 4) : 0,
          .min_rate = floor};
}

// From [heads, rank, head_dim] to [rank, heads, head_dim].
std::vector<float> ReadByRank(const Module& module, const std::string& name,
                              const OperatorSpec& spec) {
  const int64_t dim = spec.value_dim;
  const std::vector<float> by_head =
      module.ValuesOfShape(name, {spec.value_heads, spec.mimo_rank, dim});
  std::vector<float> by_rank(by_head.size());
  for (int64_t i = 0; i * dim < std::ssize(by_head); ++i) {
    const int64_t place = i % spec.mimo_rank * spec.value_heads + i / spec.mimo_rank;
    std::copy_n(&by_head[i * dim], dim, &by_rank[place * dim]);
  }
  return by_rank;
}

Mixer ReadMamba3Mixer(const Module& module) {
  const Settings& config = module.config;
  const float epsilon = Positive(config, "norm_eps", 1e-5F);
  const bool has_bias = config.Flag("use_bias", false);
  const OperatorSpec spec = ReadMamba3Spec(module);
  const int heads = spec.value_heads;
  const int inner = ValueWidth(spec);
  const int keys = spec.readouts() * KeyWidth(spec);

  Mixer mixer = {.op = {.spec = spec}};
  for (const ParameterTensor& tensor : ParameterTensors(spec)) {
    mixer.op.parameters.*tensor.values =
        module.ValuesOfShape(std::string(tensor.name), tensor.shape);
  }
  SplitRows(module.Projection("in_proj", 2 * inner + 2 * keys + 3 * heads + spec.angles, has_bias),
            &Feature::projection,
            {{&mixer.output_gate, inner},
             {&mixer.value, inner},
             {&mixer.key, keys},
             {&mixer.query, keys},
             {&mixer.gate, heads},
             {&mixer.rate, heads},
             {&mixer.beta, heads},
             {&mixer.angles, spec.angles}});
  mixer.key.norm = {module.Values("B_norm.weight", spec.key_dim), epsilon};
  mixer.query.norm = {module.Values("C_norm.weight", spec.key_dim), epsilon};
  if (spec.mimo_rank > 0) {
    mixer.gate_scales = ReadByRank(module, "mimo_z", spec);
    mixer.output_weights = ReadByRank(module, "mimo_o", spec);
  }
  if (config.Flag("is_outproj_norm", false)) {
    mixer.modulate = {.norm = GateNorm::kBeforeGate,
                      .group = spec.value_dim,
                      .weight = module.Values("norm.weight", inner),
                      .epsilon = epsilon};
  }
  mixer.output = module.Weights("out_proj", module.hidden_size, inner, has_bias);
  return mixer;
}

ResidualStack ReadMamba3(const Module& model) {
  return ReadMixerStack(model, ReadMamba3Mixer, Positive(model.config, "norm_eps", 1e-5F),
                        IsTied(model));
}

}  // namespace

const Architecture kMamba3 = {.read_model = ReadMamba3,
                              .root = "backbone.",
                              .read_mixer = ReadMamba3Mixer,
                              .mixer_name = "mixer",
                              .mixer_tensor = "dt_bias"};

}  // namespace rondo
