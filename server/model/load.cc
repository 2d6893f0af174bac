#include "server/model/load.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/model/architectures.h"
#include "server/model/checkpoint.h"
#include "server/model/fingerprint.h"
#include "server/model/network_builder.h"

namespace rondo {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxVocabulary = 1 << 22;

absl::StatusOr<const Architecture*> ArchitectureOf(const Settings& config) {
  for (const Settings& section : {config, config.Section("text_config")}) {
    if (!section.Has("quantization_config")) continue;
    section.Refuse("quantization_config",
                   absl::StrCat("is not supported (method '",
                                section.Section("quantization_config").Text("quant_method", "?"),
                                "'): the weights must be bf16, fp16 or fp32"));
  }
  const std::string type = config.Text("model_type");
  ABSL_RETURN_IF_ERROR(config.status());

  std::vector<std::string_view> known;
  for (const Architecture& architecture : Architectures()) {
    if (architecture.model_type == type) return &architecture;
    known.push_back(architecture.model_type);
  }
  config.Refuse("model_type", absl::StrCat("is '", type, "', which is not supported. These are: ",
                                           absl::StrJoin(known, ", ")));
  return config.status();
}

// What comes before "layers.0." depends on the class that saved the checkpoint.
std::string RootOf(const Checkpoint& checkpoint) {
  for (const char* root : {"backbone.", "model.backbone.", "model.language_model.", "model."}) {
    if (checkpoint.HasAnyUnder(absl::StrCat(root, "layers."))) return root;
  }
  return "";
}

// Reads one model out of a checkpoint.
class Loader {
 public:
  static absl::StatusOr<Loader> Open(const LoadOptions& options) {
    ABSL_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Open(options.checkpoint));
    ABSL_ASSIGN_OR_RETURN(const Architecture* architecture, ArchitectureOf(checkpoint.config()));
    return Loader(options, std::move(checkpoint), *architecture);
  }

  absl::StatusOr<Model> LoadLayer(std::string name, int index) {
    if (!checkpoint_.Has(Witness(index))) {
      std::vector<int> recurrent;
      for (int layer = 0; layer < kMaxLayers; ++layer) {
        if (checkpoint_.Has(Witness(layer))) recurrent.push_back(layer);
      }
      checkpoint_.Refuse(Witness(index), absl::StrCat("is missing, so layer ", index,
                                                      " has no recurrent mixer. These do: [",
                                                      absl::StrJoin(recurrent, ", "), "]"));
    }
    const Mixer mixer = ReadMixer(index);
    ABSL_RETURN_IF_ERROR(checkpoint_.status());
    NetworkBuilder builder = BuilderFor(mixer);
    builder.AddMixer("", mixer);
    return Finish(std::move(name), std::move(builder).FinishLayer(), mixer);
  }

  absl::StatusOr<Model> LoadLanguageModel(std::string name) {
    RefuseHybrids();
    const bool fla = architecture_.stack == Stack::kFla;
    const int layers = config_.Size("num_hidden_layers", kMaxLayers);
    const Mixer first = ReadMixer(0);
    ABSL_RETURN_IF_ERROR(checkpoint_.status());

    NetworkBuilder builder = BuilderFor(first);
    // These architectures have one epsilon for all their norms.
    const auto add_norm = [&](const std::string& norm) {
      builder.AddNorm(checkpoint_.ReadValues(norm + ".weight", {hidden_size_}),
                      first.modulate.epsilon);
    };
    for (int layer = 0; layer < layers; ++layer) {
      const Mixer mixer = ReadMixer(layer);
      const Mlp mlp = fla ? ReadFlaMlp(ModuleOf(layer, "mlp")) : Mlp();
      ABSL_RETURN_IF_ERROR(checkpoint_.status());
      add_norm(NameIn(layer, fla ? "attn_norm" : "norm"));
      builder.AddMixer(absl::StrCat("layers.", layer, "."), mixer);
      if (!fla) continue;
      add_norm(NameIn(layer, "mlp_norm"));
      builder.AddMlp(mlp);
    }
    add_norm(root_ + (fla ? "norm" : "norm_f"));
    Network network = std::move(builder).FinishLanguageModel(ReadVocabulary());
    ABSL_RETURN_IF_ERROR(checkpoint_.status());

    ABSL_ASSIGN_OR_RETURN(std::vector<int32_t> stop_ids,
                          ReadStopIds(network.vocabulary->head.rows()));
    ABSL_ASSIGN_OR_RETURN(Model model, Finish(std::move(name), std::move(network), first));
    model.stop_ids = std::move(stop_ids);
    return model;
  }

 private:
  Loader(const LoadOptions& options, Checkpoint checkpoint, const Architecture& architecture)
      : options_(options),
        checkpoint_(std::move(checkpoint)),
        architecture_(architecture),
        config_(checkpoint_.config().Section("text_config")),
        root_(RootOf(checkpoint_)),
        hidden_size_(config_.Size("hidden_size", kMaxWidth)) {}

  std::string NameIn(int layer, std::string_view part) const {
    return absl::StrCat(root_, "layers.", layer, ".", part);
  }

  std::string Witness(int layer) const {
    return absl::StrCat(NameIn(layer, architecture_.mixer_name), ".", architecture_.witness);
  }

  Module ModuleOf(int layer, std::string_view part) {
    return {checkpoint_, config_, NameIn(layer, part) + ".", hidden_size_};
  }

  Mixer ReadMixer(int layer) {
    return architecture_.read_mixer(ModuleOf(layer, architecture_.mixer_name));
  }

  void RefuseHybrids() const {
    constexpr std::string_view kOnlyLayers =
        "so it cannot be a language model. Its recurrent layers can be served one by one";
    if (architecture_.stack == Stack::kUnsupported) {
      config_.Refuse("model_type", absl::StrCat("is '", architecture_.model_type,
                                                "', which has softmax attention, ", kOnlyLayers));
    }
    for (const std::string_view key : {"attn", "attnres_block_size"}) {
      if (config_.Has(key)) config_.Refuse(key, absl::StrCat("adds attention, ", kOnlyLayers));
    }
  }

  Vocabulary ReadVocabulary() {
    std::string embedding = root_ + "embeddings";
    for (const char* alias : {"embedding", "embed_tokens"}) {
      if (checkpoint_.Has(root_ + alias + ".weight")) embedding = root_ + alias;
    }
    // A tied matrix may be saved under either name, or both.
    std::string head = "lm_head";
    if (config_.Flag("tie_word_embeddings", false)) {
      if (!checkpoint_.Has(head + ".weight") ||
          checkpoint_.AreEqual(head + ".weight", embedding + ".weight")) {
        head = embedding;
      } else if (!checkpoint_.Has(embedding + ".weight")) {
        embedding = head;
      }
    }
    const Shape shape = {config_.Size("vocab_size", kMaxVocabulary), hidden_size_};
    return {.embedding = checkpoint_.ReadLinear(embedding, shape).weight,
            .head = checkpoint_.ReadLinear(head, shape).weight};
  }

  absl::StatusOr<std::vector<int32_t>> ReadStopIds(int64_t vocabulary_size) const {
    constexpr std::string_view kKey = "eos_token_id";
    Settings source = config_;
    const std::filesystem::path path = options_.checkpoint / "generation_config.json";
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

  NetworkBuilder BuilderFor(const Mixer& mixer) const {
    return {{.dtype = options_.dtype.value_or(mixer.output.weight.blocks.front().dtype),
             .drafts = options_.drafts,
             .same_bits = options_.same_bits,
             .files = checkpoint_.files()},
            hidden_size_};
  }

  // Every mixer has the settings of `mixer`. All else that matters shows in the tensors.
  absl::StatusOr<Model> Finish(std::string name, Network network, const Mixer& mixer) {
    Fingerprint fingerprint;
    fingerprint.AddSpec(mixer.op.spec);
    fingerprint.AddSetting("norm_epsilon", mixer.modulate.epsilon);
    fingerprint.AddSetting("norm_group", static_cast<float>(mixer.modulate.group));
    if (mixer.gate_activation) fingerprint.AddSetting("clamp_min", mixer.gate_activation->least);
    ABSL_RETURN_IF_ERROR(checkpoint_.Scan(fingerprint, options_.on_progress));
    return Model(std::move(name), std::make_shared<const Network>(std::move(network)),
                 fingerprint.Digest());
  }

  const LoadOptions& options_;
  Checkpoint checkpoint_;
  const Architecture& architecture_;
  Settings config_;
  std::string root_;
  int hidden_size_;
};

}  // namespace

absl::StatusOr<Model> LoadLanguageModel(std::string name, const LoadOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Loader loader, Loader::Open(options));
  return loader.LoadLanguageModel(std::move(name));
}

absl::StatusOr<Model> LoadLayer(std::string name, int index, const LoadOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Loader loader, Loader::Open(options));
  return loader.LoadLayer(std::move(name), index);
}

}  // namespace rondo
