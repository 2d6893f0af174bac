#include "server/config/config.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "kernels/round_up.h"
#include "kernels/segment.h"
#include "server/backend/backend.h"
#include "server/backend/model_plan.h"
#include "server/config/capacity.h"
#include "server/config/config_file.h"
#include "server/config/key_reader.h"
#include "server/model/load.h"
#include "server/model/parameters.h"

namespace rondo {
namespace {

absl::StatusOr<Model> LoadOperator(const std::string& name, const OperatorSource& source) {
  if (!source.parameters) return Model(name, Operator{.spec = source.spec});
  absl::StatusOr<OperatorParameters> parameters = LoadParameters(source.spec, *source.parameters);
  if (!parameters.ok()) return Invalid("operator.parameters: ", parameters.status().message());
  return Model(name, Operator{.spec = source.spec, .parameters = *std::move(parameters)});
}

absl::StatusOr<Model> LoadModel(const ModelSource& source, const Platform& platform,
                                const ReadProgress& on_progress) {
  if (const auto* op = std::get_if<OperatorSource>(&source.from))
    return LoadOperator(source.name, *op);
  auto [options, layer] = std::get<CheckpointSource>(source.from);
  options.on_progress = std::bind_front(on_progress, source.name);
  options.reserve = platform.reserve;
  return layer ? LoadLayer(source.name, *layer, options) : LoadLanguageModel(source.name, options);
}

// Raises the limits that are not `given` to suit the device and the models.
void RaiseDefaults(const std::set<std::string>& given, Config& config) {
  Limits& limits = config.limits;
  const auto raise = [&](const std::string& key, int64_t& limit, int64_t least) {
    if (!given.contains(key)) limit = std::max(limit, least);
  };
  if (config.platform.gpu) {
    // A matrix product's last, partly filled wave of tiles then wastes less.
    raise("max_batch_tokens", limits.max_batch_tokens, 8192);
    // A CPU needs neither of these, since its pool is host memory already.
    raise("host_tier_bytes", limits.host_tier_bytes, 2 * kGiB);
    if (std::ranges::any_of(config.models, &Model::prefix_cache)) {
      raise("prefix_cache_host_bytes", limits.prefix_cache_host_bytes, 2 * kGiB);
    }
  }
  for (const Model& model : config.models) {
    raise("max_batch_bytes", limits.max_batch_bytes, StagedBytes(model, kChunkTokens));
    const ModelPlan plan = ModelPlan::Of(model.program);
    const int64_t one_export = RoundUp(plan.state_bytes, kStagingAlignment) +
                               (kMaxTailPages + plan.pages_per_part) * plan.page_bytes;
    raise("transfer_bytes", limits.transfer_bytes, 2 * one_export);
  }
}

absl::StatusOr<Config> ParseAndLoad(const std::filesystem::path& path, const Platform& platform,
                                    const ReadProgress& on_progress) {
  ABSL_ASSIGN_OR_RETURN(const ConfigFile file, ParseConfigFile(path));
  Config config{.limits = file.limits, .platform = platform};
  for (const ModelSource& source : file.models) {
    absl::StatusOr<Model> model = LoadModel(source, platform, on_progress);
    if (!model.ok()) return InModel(config.models.size(), source.name, model.status());
    config.models.push_back(*std::move(model));

    const auto* checkpoint = std::get_if<CheckpointSource>(&source.from);
    if (checkpoint != nullptr && checkpoint->options.max_context_tokens)
      config.fixed_contexts.insert(source.name);
  }
  RaiseDefaults(file.given_limits, config);
  return config;
}

}  // namespace

Config DefaultConfig(std::vector<Model> models, const Platform& platform) {
  Config config{.models = std::move(models), .platform = platform};
  RaiseDefaults(/*given=*/{}, config);
  return config;
}

absl::StatusOr<Config> LoadConfig(const std::filesystem::path& path, const Platform& platform,
                                  const ReadProgress& on_progress) {
  absl::StatusOr<Config> config = ParseAndLoad(path, platform, on_progress);
  if (!config.ok()) return Invalid(path.string(), ": ", config.status().message());
  return config;
}

absl::StatusOr<Config> ConfigForCheckpoint(const CheckpointFlags& flags, const Platform& platform,
                                           const ReadProgress& on_progress) {
  ABSL_ASSIGN_OR_RETURN(const ModelSource source, ParseCheckpointFlags(flags));
  ABSL_ASSIGN_OR_RETURN(Model model, LoadModel(source, platform, on_progress));
  return DefaultConfig({std::move(model)}, platform);
}

}  // namespace rondo
