#include "server/model/sampling_options.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/model/settings.h"
#include "spdlog/spdlog.h"

namespace rondo {

Sampling ReadDefaultSampling(const std::filesystem::path& folder, int vocabulary_size) {
  const absl::StatusOr<Settings> config = Settings::Read(folder / "generation_config.json");
  if (!config.ok()) return {};

  Sampling sampling{.temperature = 1};
  for (const SamplingOption& option : kSamplingOptions) {
    const float value = config->Number(option.name, sampling.*option.member);
    if (option.Allows(value)) {
      sampling.*option.member = value;
    } else {
      config->Refuse(option.name, absl::StrCat("must be ", option.rule));
    }
  }
  sampling.top_k = static_cast<int32_t>(
      std::clamp(config->Number("top_k", 0), 0.0F, static_cast<float>(vocabulary_size)));
  if (!config->Flag("do_sample", config->Has("temperature"))) sampling.temperature = 0;
  if (!config->status().ok()) {
    spdlog::warn("ignoring a default for sampling: {}", config->status().message());
  }
  return sampling;
}

}  // namespace rondo
