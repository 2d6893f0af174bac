#pragma once

#include <filesystem>
#include <limits>
#include <string_view>

#include "kernels/readout.h"

namespace rondo {

// A real-valued member of Sampling. The checks of a request, the defaults of a checkpoint and
// ListModels all follow from its row below.
struct SamplingOption {
  constexpr bool Allows(float value) const { return value >= min && value <= max; }

  std::string_view name;  // In rondo.v1.Sampling, and in generation_config.json.
  float Sampling::* member;
  float min;
  float max;
  std::string_view rule;  // The range, in words.
};

inline constexpr float kLeastPositive = std::numeric_limits<float>::denorm_min();
inline constexpr float kGreatestFinite = std::numeric_limits<float>::max();

inline constexpr SamplingOption kSamplingOptions[] = {
    {"temperature", &Sampling::temperature, 0, kGreatestFinite, "finite and at least 0"},
    {"top_p", &Sampling::top_p, kLeastPositive, 1, "above 0 and at most 1"},
    {"min_p", &Sampling::min_p, 0, 1, "from 0 to 1"},
    {"presence_penalty", &Sampling::presence_penalty, -2, 2, "from -2 to 2"},
    {"frequency_penalty", &Sampling::frequency_penalty, -2, 2, "from -2 to 2"},
    {"repetition_penalty", &Sampling::repetition_penalty, 0.01F, 100, "from 0.01 to 100"},
};

// What `folder`/generation_config.json sets, if there is one. These are only its author's advice,
// so a value that no request could have is ignored with a warning, and the model still loads.
Sampling ReadDefaultSampling(const std::filesystem::path& folder, int vocabulary_size);

}  // namespace rondo
