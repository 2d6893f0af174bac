// Rotary position embedding (RoPE) as transformers configures it: under `rope_parameters`, or in
// older files as `rope_theta`, `partial_rotary_factor` and `rope_scaling`.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/attention.h"
#include "server/model/settings.h"

namespace rondo {

// Beyond this, fp32 cannot tell one position from the next.
inline constexpr int64_t kMaxContextTokens = 1 << 24;

struct RotaryDefaults {
  float theta = 1e4F;
  // The share of a head that is rotated, in an architecture that lets the config choose it.
  std::optional<float> partial_factor;
};

// Rotates the first `channels` of each head, with no scaling.
Rotary PlainRotary(float theta, int channels);

Rotary ReadRotary(const Settings& config, int head_dim, const RotaryDefaults& defaults = {});

// Whether `rope_theta` is there and null, by which some architectures mean no rotation.
bool HasNullTheta(const Settings& config);

// `max_position_embeddings`, or the length to which YaRN stretches the model if that is greater.
int64_t ReadContextLimit(const Settings& config, std::string_view key, int default_positions);

}  // namespace rondo
