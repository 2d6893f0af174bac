#include "server/model/rotary.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "server/model/module.h"

namespace rondo {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr int kAnyLength = std::numeric_limits<int>::max();

// A config's RoPE settings, wherever it keeps them.
class RopeSettings {
 public:
  explicit RopeSettings(const Settings& config)
      : config_(config),
        key_(config.Has("rope_scaling") && !config.Section("rope_scaling").empty()
                 ? "rope_scaling"
                 : "rope_parameters"),
        section_(config.Section(key_)) {}

  const Settings& section() const { return section_; }

  std::string_view type_key() const { return section_.Either("rope_type", "type"); }
  std::string type() const {
    return config_.Has(key_) ? section_.Text(type_key(), "default") : "default";
  }

  // For a key that may also stand at the top.
  const Settings& HolderOf(std::string_view key) const {
    return section_.Has(key) || section_.IsNull(key) ? section_ : config_;
  }

  // The length that the model was trained on before its frequencies were scaled.
  double OriginalLength() const {
    constexpr std::string_view kKey = "original_max_position_embeddings";
    if (config_.Has(kKey)) return config_.Size(kKey, kAnyLength);
    if (section_.Has(kKey)) return section_.Size(kKey, kAnyLength);
    return config_.Size("max_position_embeddings", kAnyLength);
  }

  double Factor() const {
    if (section_.IsNull("factor")) {
      return config_.Size("max_position_embeddings", kAnyLength) / OriginalLength();
    }
    return Positive(section_, "factor");
  }

 private:
  const Settings& config_;
  const std::string_view key_;
  const Settings section_;
};

// Slows frequency j by `factor` where slowed(j, frequency) is 1, leaves it where that is 0, and
// blends the two in between.
void Stretch(Rotary& rotary, double factor, const auto& slowed) {
  for (size_t j = 0; j < rotary.frequencies.size(); ++j) {
    const double frequency = rotary.frequencies[j];
    const double share = std::clamp<double>(slowed(j, frequency), 0, 1);
    rotary.frequencies[j] = static_cast<float>(std::lerp(frequency, frequency / factor, share));
  }
}

void ApplyYarn(const RopeSettings& rope, double theta, Rotary& rotary) {
  const Settings& section = rope.section();
  RefuseIf(section.Has("mscale"), section, "mscale");
  RefuseIf(section.Has("mscale_all_dim"), section, "mscale_all_dim");
  RefuseIf(!section.Flag("truncate", true), section, "truncate");

  // The index of the frequency that makes so many turns within the original length.
  const double channels = 2.0 * rotary.frequencies.size();
  const auto index_of = [&](double turns) {
    return channels * std::log(rope.OriginalLength() / (kTurn * turns)) / (2 * std::log(theta));
  };
  const double low = std::max(std::floor(index_of(Positive(section, "beta_fast", 32))), 0.0);
  const double high =
      std::min(std::ceil(index_of(Positive(section, "beta_slow", 1))), channels - 1);
  const double factor = rope.Factor();
  Stretch(rotary, factor,
          [&](double j, double) { return (j - low) / (high == low ? 1e-3 : high - low); });
  rotary.scale = Positive(section, "attention_factor", 1 + 0.1 * std::log(std::max(factor, 1.0)));
}

void ApplyLlama3(const RopeSettings& rope, Rotary& rotary) {
  const double low = Positive(rope.section(), "low_freq_factor");
  const double high = Positive(rope.section(), "high_freq_factor");
  if (high <= low) return rope.section().Refuse("high_freq_factor", "must exceed low_freq_factor");
  const double length = rope.OriginalLength();
  Stretch(rotary, rope.Factor(), [&](double, double frequency) {
    return (high - length * frequency / kTurn) / (high - low);
  });
}

}  // namespace

Rotary PlainRotary(float theta, int channels) {
  Rotary rotary;
  for (int j = 0; j < channels / 2; ++j) {
    rotary.frequencies.push_back(static_cast<float>(std::pow(double{theta}, -2.0 * j / channels)));
  }
  return rotary;
}

// Text has the same position on all three axes of multimodal RoPE, so the mrope_* keys do nothing.
Rotary ReadRotary(const Settings& config, int head_dim, const RotaryDefaults& defaults) {
  const RopeSettings rope(config);
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (!rope.section().Has(layer_type)) continue;
    config.Refuse("rope_parameters", "has settings for each type of layer, which is not supported");
  }

  const float theta = rope.HolderOf("rope_theta").Number("rope_theta", defaults.theta);
  if (theta <= 1) config.Refuse("rope_theta", "must be greater than 1");

  constexpr std::string_view kPartial = "partial_rotary_factor";
  const float share = rope.HolderOf(kPartial).Number(kPartial, defaults.partial_factor.value_or(1));
  RefuseIf(share != 1 && !defaults.partial_factor, config, kPartial);
  const auto channels =
      static_cast<int>(static_cast<float>(head_dim) * std::clamp(share, 0.F, 1.F));
  if (share < 0 || share > 1 || channels % 2 != 0) {
    config.Refuse(kPartial,
                  absl::StrCat("must give an even number of the ", head_dim, " channels"));
  }

  Rotary rotary = PlainRotary(theta, channels);
  const std::string type = rope.type();
  if (type == "yarn") {
    ApplyYarn(rope, theta, rotary);
  } else if (type == "llama3") {
    ApplyLlama3(rope, rotary);
  } else if (type != "default") {
    config.Refuse(rope.type_key(), absl::StrCat("is '", type, "', and the only kinds of RoPE that ",
                                                "are supported are default, yarn and llama3"));
  }
  return rotary;
}

bool HasNullTheta(const Settings& config) {
  return RopeSettings(config).HolderOf("rope_theta").IsNull("rope_theta");
}

int64_t ReadContextLimit(const Settings& config, std::string_view key, int default_positions) {
  double limit = config.Size(key, kAnyLength, default_positions);
  if (const RopeSettings rope(config); rope.type() == "yarn") {
    limit = std::max(limit, rope.OriginalLength() * rope.Factor());
  }
  return std::llround(std::min<double>(limit, kMaxContextTokens));
}

}  // namespace rondo
