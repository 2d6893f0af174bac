#include "server/model/module.h"

#include <cmath>

#include "absl/strings/str_cat.h"

namespace rondo {

bool Module::Has(const std::string& name) const { return checkpoint.Has(prefix + name); }

std::vector<float> Module::Values(const std::string& name, int count) const {
  return checkpoint.ReadValues(prefix + name, {count});
}

Linear Module::Weights(const std::string& name, int rows, int columns, bool has_bias) const {
  return checkpoint.ReadLinear(prefix + name, {rows, columns}, has_bias);
}

Linear Module::Projection(const std::string& name, int rows, bool has_bias) const {
  return Weights(name, rows, hidden_size, has_bias);
}

Linear Module::Filters(const std::string& name, int channels, int taps, bool has_bias) const {
  return checkpoint.ReadLinear(prefix + name, {channels, 1, taps}, has_bias);
}

Operator Module::ReadOperator(OperatorSpec spec, const std::string& within) const {
  spec.q_scale = DefaultQueryScale(spec.family, spec.key_dim);
  Operator op = {.spec = spec};
  for (const ParameterTensor& tensor : ParameterTensors(spec)) {
    op.parameters.*tensor.values =
        Values(absl::StrCat(within, tensor.name), static_cast<int>(NumElements(tensor.shape)));
  }
  for (const float a_log : op.parameters.a_log) {
    if (std::isinf(std::exp(a_log))) {
      checkpoint.Refuse(prefix + within + "A_log",
                        absl::StrCat("has ", a_log, ", whose exponential overflows"));
    }
  }
  return op;
}

void RefuseIf(bool present, const Settings& config, std::string_view key) {
  if (present) config.Refuse(key, "asks for a variant that is not supported");
}

void RequireSilu(const Settings& config, std::string_view key) {
  const std::string activation = config.Text(key, "silu");
  if (activation != "silu" && activation != "swish") {
    config.Refuse(key, absl::StrCat("is '", activation, "', and only silu is supported"));
  }
}

float Epsilon(const Settings& config, std::string_view key, float fallback) {
  const float epsilon = config.Number(key, fallback);
  if (epsilon <= 0) config.Refuse(key, "must be positive");
  return epsilon;
}

int Taps(const Settings& config, std::string_view key) {
  const int taps = config.Size(key, kMaxTaps, 4);
  if (taps < 2) config.Refuse(key, "must be at least 2");
  return taps;
}

int SharedHeads(const Settings& config, std::string_view key, int heads,
                std::optional<int> fallback) {
  const int shared = config.Size(key, kMaxHeads, fallback);
  if (heads % shared != 0) config.Refuse(key, absl::StrCat("must divide the ", heads, " heads"));
  return shared;
}

int ExpandedDim(const Settings& config, std::string_view key, float fallback, double base) {
  const double dim = std::round(base * config.Number(key, fallback));
  if (dim >= 1 && dim <= kMaxHeadDim) return static_cast<int>(dim);
  config.Refuse(key, absl::StrCat("gives heads of size ", dim, ", outside 1 to ", kMaxHeadDim));
  return 1;
}

}  // namespace rondo
