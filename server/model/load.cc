#include "server/model/load.h"

#include <cmath>
#include <memory>
#include <string_view>
#include <system_error>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/model/architectures/architectures.h"
#include "server/model/checkpoint.h"
#include "server/model/fingerprint.h"
#include "server/model/network_builder.h"
#include "server/model/rotary.h"
#include "server/model/stack_fingerprint.h"

namespace rondo {
namespace {

absl::StatusOr<const Architecture*> ArchitectureOf(const Settings& config) {
  for (const Settings& section : {config, config.Section("text_config")}) {
    RefuseIf(section.Has("per_layer_config"), section, "per_layer_config");
    RefuseIf(!section.Flag("is_causal", true), section, "is_causal");
    if (!section.Has("quantization_config")) continue;
    section.Refuse("quantization_config",
                   absl::StrCat("is not supported (method '",
                                section.Section("quantization_config").Text("quant_method", "?"),
                                "'): the weights must be bf16, fp16 or fp32"));
  }
  const Architecture* architecture = FindArchitecture(config);
  ABSL_RETURN_IF_ERROR(config.status());
  return architecture;
}

// What comes before "layers.0." depends on the class that saved the checkpoint.
std::string RootOf(const Checkpoint& checkpoint, const Architecture& architecture) {
  for (const char* root : {"backbone.", "model.backbone.", "model.language_model.", "model.", ""}) {
    if (checkpoint.HasAnyUnder(absl::StrCat(root, "layers."))) return root;
  }
  return std::string(architecture.root);
}

const Linear& OutputOf(const Block& block) {
  return std::visit([](const auto& kind) -> const Linear& { return kind.output; }, block);
}

// Reads one model out of a checkpoint.
class Loader {
 public:
  Loader(Checkpoint& checkpoint, const Architecture& architecture)
      : checkpoint_(checkpoint),
        architecture_(architecture),
        config_(checkpoint.config().Section("text_config")),
        root_{checkpoint, config_, RootOf(checkpoint, architecture),
              config_.Size("hidden_size", kMaxWidth)} {}

  absl::StatusOr<Model> LoadLayer(std::string name, int index, const LoadOptions& options) {
    RequireMixer(index);
    ABSL_RETURN_IF_ERROR(checkpoint_.status());
    const Mixer mixer = architecture_.read_mixer(MixerOf(index));
    checkpoint_.RefuseUnread(MixerOf(index).prefix);
    ABSL_RETURN_IF_ERROR(checkpoint_.status());

    Network network = EmptyNetwork(options, mixer.output);
    BuildLayer(mixer, network);
    Fingerprint fingerprint;
    AddSettingsOf(mixer, fingerprint);
    return Finish(std::move(name), std::move(network), std::move(fingerprint), options);
  }

  absl::StatusOr<ResidualStack> ReadStack() {
    RefuseExpertsIf(architecture_.read_model == nullptr, config_, "model_type");
    ABSL_RETURN_IF_ERROR(checkpoint_.status());
    ResidualStack stack = architecture_.read_model(root_);
    checkpoint_.RefuseUnread("");
    ABSL_RETURN_IF_ERROR(checkpoint_.status());
    return stack;
  }

  absl::StatusOr<Model> LoadLanguageModel(std::string name, const LoadOptions& options) {
    ABSL_ASSIGN_OR_RETURN(const ResidualStack stack, ReadStack());
    Network network = EmptyNetwork(options, OutputOf(stack.steps.front().branches.front().block));
    if (stack.Find<SelfAttention>() != nullptr) {
      ABSL_ASSIGN_OR_RETURN(network.max_context_tokens, ContextLimit(options));
    }
    BuildLanguageModel(stack, network);
    ABSL_ASSIGN_OR_RETURN(std::vector<int32_t> stop_ids,
                          ReadStopIds(options.checkpoint, stack.vocabulary.head.rows()));
    Fingerprint fingerprint;
    AddSettingsOf(stack, fingerprint);
    ABSL_ASSIGN_OR_RETURN(
        Model model, Finish(std::move(name), std::move(network), std::move(fingerprint), options));
    model.stop_ids = std::move(stop_ids);
    return model;
  }

 private:
  Module MixerOf(int layer) const { return root_.Layer(layer) / architecture_.mixer_name; }

  void RequireMixer(int index) {
    if (architecture_.read_mixer == nullptr) {
      return config_.Refuse("model_type", "has no recurrent layers, and is served only whole");
    }
    const std::string tensor(architecture_.mixer_tensor);
    if (MixerOf(index).Has(tensor)) return;
    std::vector<int> recurrent;
    for (int layer = 0; layer < kMaxLayers; ++layer) {
      if (MixerOf(layer).Has(tensor)) recurrent.push_back(layer);
    }
    checkpoint_.Refuse(
        MixerOf(index).prefix + tensor,
        absl::StrCat("is missing, so layer ", index, " has no recurrent mixer. These do: [",
                     absl::StrJoin(recurrent, ", "), "]"));
  }

  absl::StatusOr<int64_t> ContextLimit(const LoadOptions& options) const {
    const int64_t limit = ReadContextLimit(config_, architecture_.default_positions);
    ABSL_RETURN_IF_ERROR(config_.status());
    const int64_t wanted = options.max_context_tokens.value_or(limit);
    if (wanted >= 1 && wanted <= limit) return wanted;
    return absl::InvalidArgumentError(
        absl::StrCat("max_context_tokens is ", wanted, ", but ", options.checkpoint.native(),
                     " allows from 1 to ", limit, " tokens (see its max_position_embeddings)"));
  }

  absl::StatusOr<std::vector<int32_t>> ReadStopIds(const std::filesystem::path& folder,
                                                   int64_t vocabulary_size) const {
    constexpr std::string_view kKey = "eos_token_id";
    Settings source = config_.Has(kKey) ? config_ : checkpoint_.config();
    const std::filesystem::path path = folder / "generation_config.json";
    if (std::error_code ignored; std::filesystem::exists(path, ignored)) {
      ABSL_ASSIGN_OR_RETURN(Settings generation, Settings::Read(path));
      if (generation.Has(kKey)) source = std::move(generation);
    }
    std::vector<int32_t> ids;
    for (const float id : source.Numbers(kKey)) {
      // Configs often keep their class's default, even if no such token exists.
      if (id >= 0 && id < static_cast<float>(vocabulary_size)) ids.push_back(std::lround(id));
    }
    ABSL_RETURN_IF_ERROR(source.status());
    return ids;
  }

  // By default it has the dtype in which `projection` is stored.
  Network EmptyNetwork(const LoadOptions& options, const Linear& projection) const {
    return {.dtype = options.dtype.value_or(projection.weight.blocks.front().dtype),
            .drafts = options.drafts,
            .same_bits = options.same_bits,
            .files = checkpoint_.files()};
  }

  absl::StatusOr<Model> Finish(std::string name, Network network, Fingerprint fingerprint,
                               const LoadOptions& options) {
    ABSL_RETURN_IF_ERROR(checkpoint_.Scan(fingerprint, options.on_progress));
    return Model(std::move(name), std::make_shared<const Network>(std::move(network)),
                 fingerprint.Digest());
  }

  Checkpoint& checkpoint_;
  const Architecture& architecture_;
  const Settings config_;
  const Module root_;
};

}  // namespace

absl::StatusOr<Model> LoadLanguageModel(std::string name, const LoadOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Open(options.checkpoint));
  ABSL_ASSIGN_OR_RETURN(const Architecture* architecture, ArchitectureOf(checkpoint.config()));
  return Loader(checkpoint, *architecture).LoadLanguageModel(std::move(name), options);
}

absl::StatusOr<Model> LoadLayer(std::string name, int index, const LoadOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Open(options.checkpoint));
  ABSL_ASSIGN_OR_RETURN(const Architecture* architecture, ArchitectureOf(checkpoint.config()));
  return Loader(checkpoint, *architecture).LoadLayer(std::move(name), index, options);
}

absl::StatusOr<std::map<std::string, Shape>> TensorsOfLanguageModel(const std::string& config) {
  ABSL_ASSIGN_OR_RETURN(Settings settings, Settings::Parse(config, "config.json"));
  Checkpoint checkpoint = Checkpoint::WithoutTensors(std::move(settings));
  ABSL_ASSIGN_OR_RETURN(const Architecture* architecture, ArchitectureOf(checkpoint.config()));
  ABSL_RETURN_IF_ERROR(Loader(checkpoint, *architecture).ReadStack().status());
  return checkpoint.shapes_read();
}

}  // namespace rondo
