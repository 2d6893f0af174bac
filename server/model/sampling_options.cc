#include "server/model/sampling_options.h"

#include <algorithm>

#include "server/model/settings.h"

namespace rondo {

Sampling ReadDefaultSampling(const std::filesystem::path& folder, int vocabulary_size) {
  const absl::StatusOr<Settings> config = Settings::Read(folder / "generation_config.json");
  if (!config.ok()) return {};

  Sampling sampling{.temperature = 1};
  for (const SamplingOption& option : kSamplingOptions) {
    const float value = config->Number(option.name, sampling.*option.member);
    if (option.Allows(value)) sampling.*option.member = value;
  }
  sampling.top_k = static_cast<int32_t>(
      std::clamp(config->Number("top_k", 0), 0.0F, static_cast<float>(vocabulary_size)));
  if (!config->Flag("do_sample", config->Has("temperature"))) sampling.temperature = 0;
  return sampling;
}

}  // namespace rondo
