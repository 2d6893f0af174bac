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
#include "server/model/mtp_builder.h"
#include "server/model/network_builder.h"
#include "server/model/rotary.h"
#include "server/model/sampling_options.h"
#include "server/model/stack_fingerprint.h"
#include "server/text/token_table.h"

namespace rondo {
namespace {

absl::StatusOr<const Architecture*> ArchitectureOf(const Settings& config) {
  for (const Settings& section : {config, config.Section("text_config")}) {
    RefuseIf(section.Has("per_layer_config"), section, "per_layer_config");
    RefuseIf(!section.Flag("is_causal", true), section, "is_causal");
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

// The matrix whose dtype is the model's default. A mixture of experts may have no output
// projection, and its router may be stored more precisely than the rest, so there it is an
// expert's.
const Matrix& OutputOf(const Block& block) {
  if (const auto* mixture = std::get_if<ExpertMixture>(&block)) return mixture->experts[0].down;
  return std::visit([](const auto& kind) -> const Matrix& { return kind.output.weight; }, block);
}

// A model serves token ids whatever its tokenizer, so only the requests that need one are refused.
void ReadTokenizer(const std::filesystem::path& folder, Model& model) {
  absl::StatusOr<TokenTable> tokens = TokenTable::Read(folder, model.vocabulary_size);
  if (!tokens.ok()) {
    model.no_tokens_cause = tokens.status().message();
    return;
  }
  model.special_ids = tokens->special_ids();
  model.tokens = std::make_shared<const TokenTable>(*std::move(tokens));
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

    Network network = EmptyNetwork(options, mixer.output.weight);
    BuildLayer(mixer, network);
    Fingerprint fingerprint;
    AddSettingsOf(mixer, fingerprint);
    return Finish(std::move(name), std::move(network), std::move(fingerprint), options);
  }

  absl::StatusOr<ResidualStack> ReadStack() {
    ABSL_RETURN_IF_ERROR(checkpoint_.status());
    ResidualStack stack = architecture_.read_model(root_);
    checkpoint_.RefuseUnread("");
    DropUnreachableWindows(stack);
    ABSL_RETURN_IF_ERROR(checkpoint_.status());
    return stack;
  }

  absl::StatusOr<Network> NetworkOf(const ResidualStack& stack, const LoadOptions& options) const {
    Network network = EmptyNetwork(options, OutputOf(stack.steps.front().branches.front().block));
    BuildLanguageModel(stack, network);
    if (!AttentionLayersOf(network).empty()) {
      ABSL_ASSIGN_OR_RETURN(network.max_context_tokens, ContextLimit(options));
    }
    if (stack.mtp) BuildMtpHead(stack, options.Speculates(), network);
    return network;
  }

  absl::StatusOr<Model> LoadLanguageModel(std::string name, const LoadOptions& options) {
    ABSL_ASSIGN_OR_RETURN(const ResidualStack stack, ReadStack());
    ABSL_ASSIGN_OR_RETURN(Network network, NetworkOf(stack, options));
    ABSL_ASSIGN_OR_RETURN(std::vector<int32_t> stop_ids,
                          ReadStopIds(options.checkpoint, stack.vocabulary.head.rows()));
    Fingerprint fingerprint;
    AddSettingsOf(stack, fingerprint);
    ABSL_ASSIGN_OR_RETURN(
        Model model, Finish(std::move(name), std::move(network), std::move(fingerprint), options));
    model.stop_ids = std::move(stop_ids);
    model.default_sampling = ReadDefaultSampling(options.checkpoint, model.vocabulary_size);
    ReadTokenizer(options.checkpoint, model);
    model.prefix_cache = options.prefix_cache;
    model.speculation = options.Speculates();
    return model;
  }

 private:
  Module MixerOf(int layer) const { return root_.Layer(layer) / architecture_.mixer_name; }

  void RequireMixer(int index) {
    if (architecture_.read_mixer == nullptr) {
      return config_.Refuse("model_type",
                            "has no mixer that stands alone, and is served only whole");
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

  std::string_view PositionsKey() const {
    return config_.Either(architecture_.positions_key, "max_position_embeddings");
  }

  // A window that holds the checkpoint's longest context never slides. As full attention the layer
  // gives the same results, and a short session does not pay for the whole window.
  void DropUnreachableWindows(ResidualStack& stack) const {
    for (ResidualStep& step : stack.steps) {
      for (Branch& branch : step.branches) {
        auto* block = std::get_if<SelfAttention>(&branch.block);
        if (auto* memory = std::get_if<DualMemory>(&branch.block)) block = &memory->attention;
        if (block == nullptr || block->attention.spec.window == 0) continue;
        int& window = block->attention.spec.window;
        if (window >= ReadContextLimit(config_, PositionsKey(), architecture_.default_positions)) {
          window = 0;
        }
      }
    }
  }

  absl::StatusOr<int64_t> ContextLimit(const LoadOptions& options) const {
    const std::string_view key = PositionsKey();
    const int64_t limit = ReadContextLimit(config_, key, architecture_.default_positions);
    ABSL_RETURN_IF_ERROR(config_.status());
    const int64_t wanted = options.max_context_tokens.value_or(limit);
    if (wanted >= 1 && wanted <= limit) return wanted;
    return absl::InvalidArgumentError(
        absl::StrCat("max_context_tokens is ", wanted, ", but ", options.checkpoint.native(),
                     " allows from 1 to ", limit, " tokens (see its ", key, ")"));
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
  Network EmptyNetwork(const LoadOptions& options, const Matrix& projection) const {
    return {.dtype = options.dtype.value_or(projection.blocks.front().dtype),
            .drafts = options.drafts,
            .same_bits = options.same_bits,
            .files = checkpoint_.files(),
            .release_files = checkpoint_.FileReleaser()};
  }

  absl::StatusOr<Model> Finish(std::string name, Network network, Fingerprint fingerprint,
                               const LoadOptions& options) {
    if (const absl::Status fits = options.reserve(network); !fits.ok()) {
      return absl::Status(fits.code(),
                          absl::StrCat(options.checkpoint.native(), ": ", fits.message()));
    }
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

absl::StatusOr<Network> NetworkOfLanguageModel(const std::string& config,
                                               safetensors::Tensors tensors) {
  ABSL_ASSIGN_OR_RETURN(Settings settings, Settings::Parse(config, "config.json"));
  Checkpoint checkpoint = Checkpoint::InMemory(std::move(settings), std::move(tensors));
  ABSL_ASSIGN_OR_RETURN(const Architecture* architecture, ArchitectureOf(checkpoint.config()));
  Loader loader(checkpoint, *architecture);
  ABSL_ASSIGN_OR_RETURN(const ResidualStack stack, loader.ReadStack());
  return loader.NetworkOf(stack, {});
}

}  // namespace rondo
