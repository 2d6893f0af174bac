#include "server/config/operator_config.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/config/key_reader.h"

namespace rondo {
namespace {

// Far above any real model's, and low enough that a state's elements can be counted in 31 bits.
constexpr int kMaxHeads = 4096;
constexpr int kMaxWidth = 1 << 24;

constexpr double kMaxFloat = std::numeric_limits<float>::max();
constexpr double kMinFloat = std::numeric_limits<float>::min();

int ReadSize(KeyReader& keys, std::string_view key, int max) {
  int64_t size = 1;
  keys.Require(key);
  keys.ReadInteger(key, 1, max, size);
  return static_cast<int>(size);
}

float ReadFloat(KeyReader& keys, std::string_view key, double min, double max, double fallback) {
  keys.ReadNumber(key, min, max, fallback);
  return static_cast<float>(fallback);
}

void ReadHeads(KeyReader& keys, OperatorSpec& spec) {
  spec.key_heads = ReadSize(keys, "key_heads", kMaxHeads);
  spec.value_heads = ReadSize(keys, "value_heads", kMaxHeads);
  spec.key_dim = ReadSize(keys, "key_dim", kMaxHeadDim);
  spec.value_dim =
      ReadSize(keys, "value_dim",
               HasElementDecay(spec.family) ? kMaxScanRows / spec.value_heads : kMaxHeadDim);
  if (spec.value_heads % spec.key_heads != 0) {
    keys.Fail("value_heads", "must be a multiple of key_heads (", spec.key_heads, "), not ",
              spec.value_heads);
  }
  spec.q_scale = ReadFloat(keys, "q_scale", kMinFloat, kMaxFloat,
                           DefaultQueryScale(spec.family, spec.key_dim));
}

void ReadGates(KeyReader& keys, OperatorSpec& spec) {
  // The gates are different functions of the same tensors, so a default could be silently wrong.
  const std::vector<Gate> gates = GatesOf(spec.family);
  std::vector<std::string_view> names(gates.size());
  std::ranges::transform(gates, names.begin(), [](Gate gate) { return NameOf(gate); });
  spec.gate = gates[keys.ReadChoice("gate", names)];
  if (spec.gate == Gate::kBounded) {
    keys.Require("lower_bound");
    spec.lower_bound = ReadFloat(keys, "lower_bound", -kMaxFloat, -kMinFloat, 0);
  } else {
    keys.Forbid({"lower_bound"}, "any gate but bounded");
  }
  constexpr std::string_view kBetaForms[] = {"logit", "given"};
  spec.beta_as_given = keys.Has("beta") && keys.ReadChoice("beta", kBetaForms) == 1;
  if (spec.beta_as_given) keys.Forbid({"beta_scale"}, "a beta that is given");
  // Past 2 an update is no longer a contraction, and the state can grow without limit.
  spec.beta_scale = ReadFloat(keys, "beta_scale", kMinFloat, 2, 1);
}

void ReadTrapezoid(KeyReader& keys, OperatorSpec& spec) {
  constexpr double kUsualFloor = 1e-4;
  if (spec.key_dim < 2) keys.Fail("key_dim", "must be at least 2, for a pair of channels to turn");
  spec.angles = ReadSize(keys, "angles", spec.key_dim / 2);
  spec.min_rate = ReadFloat(keys, "a_floor", 0, kMaxFloat, kUsualFloor);
  if (!keys.Has("mimo_rank")) return;
  spec.mimo_rank = ReadSize(keys, "mimo_rank", kMaxMimoRank);
  if (spec.key_dim % 2 != 0) keys.Fail("key_dim", "must be even with a mimo_rank");
}

void ReadStepLimits(KeyReader& keys, const v1::OperatorConfig& config, OperatorSpec& spec) {
  const auto& limit = config.dt_limit();
  if (limit.empty()) return;
  if (limit.size() != 2 || !(limit[0] >= 0 && limit[0] <= kMaxFloat && limit[0] <= limit[1])) {
    return keys.Fail("dt_limit", "must be a pair [low, high] with 0 <= low <= high and low finite");
  }
  spec.dt_min = static_cast<float>(limit[0]);
  if (limit[1] <= kMaxFloat) spec.dt_max = static_cast<float>(limit[1]);
}

OperatorSpec ReadSpec(KeyReader& keys, const v1::OperatorConfig& config) {
  OperatorSpec spec;
  spec.family = keys.ReadEnum("family", kLastFamily);
  spec.dtype = keys.ReadEnum("dtype", DType::kFp32);
  if (config.has_drafts()) spec.drafts = config.drafts();
  const std::string family = absl::StrCat("the family ", NameOf(spec.family));

  if (HasVectorState(spec.family)) {
    keys.Forbid({"key_heads", "value_heads", "key_dim", "value_dim", "q_scale"}, family);
    spec.width = ReadSize(keys, "width", kMaxWidth);
  } else {
    keys.Forbid({"width"}, family);
    ReadHeads(keys, spec);
  }
  if (!HasDeltaRule(spec.family)) keys.Forbid({"lower_bound", "beta_scale"}, family);
  if (HasBeta(spec.family)) {
    ReadGates(keys, spec);
  } else {
    keys.Forbid({"gate", "beta"}, family);
  }
  if (IsTrapezoidal(spec.family)) {
    ReadTrapezoid(keys, spec);
  } else {
    keys.Forbid({"angles", "mimo_rank", "a_floor"}, family);
  }
  if (IsStateSpace(spec.family)) {
    ReadStepLimits(keys, config, spec);
  } else {
    keys.Forbid({"dt_limit"}, family);
  }

  if (ParameterTensors(spec).empty()) {
    keys.Forbid({"parameters"}, "an operator that has none");
  } else {
    keys.Require("parameters");
  }
  return spec;
}

}  // namespace

absl::StatusOr<OperatorSource> ReadOperator(const v1::OperatorConfig& config,
                                            const std::filesystem::path& folder) {
  KeyReader keys(config);
  const OperatorSpec spec = ReadSpec(keys, config);
  if (!keys.status().ok()) return keys.status();
  if (!config.has_parameters()) return OperatorSource{.spec = spec};
  return OperatorSource{.spec = spec, .parameters = folder / config.parameters()};
}

}  // namespace rondo
