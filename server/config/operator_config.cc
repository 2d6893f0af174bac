#include "server/config/operator_config.h"

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/config/key_reader.h"
#include "server/model/parameters.h"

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
  spec.value_dim = ReadSize(keys, "value_dim", kMaxHeadDim);
  if (spec.value_heads % spec.key_heads != 0) {
    keys.Fail("value_heads", "must be a multiple of key_heads (", spec.key_heads, "), not ",
              spec.value_heads);
  }
  spec.q_scale = ReadFloat(keys, "q_scale", kMinFloat, kMaxFloat,
                           DefaultQueryScale(spec.family, spec.key_dim));
}

void ReadDeltaRule(KeyReader& keys, OperatorSpec& spec) {
  // The gates are different functions of the same tensors, so a default could be silently wrong.
  constexpr std::string_view kGateNames[] = {"log", "softplus", "bounded"};
  spec.gate = static_cast<Gate>(keys.ReadChoice("gate", kGateNames));
  if (spec.gate == Gate::kBounded) {
    keys.Require("lower_bound");
    spec.lower_bound = ReadFloat(keys, "lower_bound", -kMaxFloat, -kMinFloat, 0);
  } else {
    keys.Forbid({"lower_bound"}, "any gate but bounded");
  }
  // Past 2 an update is no longer a contraction, and the state can grow without limit.
  spec.beta_scale = ReadFloat(keys, "beta_scale", kMinFloat, 2, 1);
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
  spec.family = keys.ReadEnum("family", Family::kDiagonal);
  spec.dtype = keys.ReadEnum("dtype", DType::kFp32);
  if (config.has_drafts()) spec.drafts = config.drafts();
  const std::string family = absl::StrCat("the family ", NameOf(spec.family));

  if (spec.family == Family::kDiagonal) {
    keys.Forbid({"key_heads", "value_heads", "key_dim", "value_dim", "q_scale"}, family);
    spec.width = ReadSize(keys, "width", kMaxWidth);
  } else {
    keys.Forbid({"width"}, family);
    ReadHeads(keys, spec);
  }
  if (HasDeltaRule(spec.family)) {
    ReadDeltaRule(keys, spec);
  } else {
    keys.Forbid({"gate", "lower_bound", "beta_scale"}, family);
  }
  if (spec.family == Family::kSsd) {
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

absl::StatusOr<Operator> ReadOperator(const v1::OperatorConfig& config,
                                      const std::filesystem::path& folder) {
  KeyReader keys(config);
  const OperatorSpec spec = ReadSpec(keys, config);
  if (!keys.status().ok()) return keys.status();
  if (!config.has_parameters()) return Operator{.spec = spec};

  absl::StatusOr<OperatorParameters> parameters =
      LoadParameters(spec, folder / config.parameters());
  if (!parameters.ok()) return Invalid("parameters: ", parameters.status().message());
  return Operator{.spec = spec, .parameters = *std::move(parameters)};
}

}  // namespace rondo
