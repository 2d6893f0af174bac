#include "tests/model/random_checkpoint.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <random>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "safetensors/safetensors.h"

namespace rondo::test {
namespace {

using Object = std::map<std::string, std::string>;

std::string Quote(const std::string& text) { return absl::StrCat("\"", text, "\""); }

std::string Json(const Object& object) {
  const auto member = [](std::string* out, const auto& entry) {
    absl::StrAppend(out, Quote(entry.first), ": ", entry.second);
  };
  return absl::StrCat("{", absl::StrJoin(object, ", ", member), "}");
}

absl::Status WriteJson(const std::filesystem::path& path, const Object& object) {
  if (std::ofstream(path) << Json(object) << '\n' << std::flush) return absl::OkStatus();
  return absl::UnknownError(absl::StrCat("cannot write ", path.native()));
}

class Generator {
 public:
  Generator(const CheckpointSpec& spec, RandomCheckpoint& checkpoint)
      : spec_(spec), checkpoint_(checkpoint), random_(spec.seed) {}

  void Generate() {
    const bool mamba = spec_.model_type == "mamba2";
    const std::string root = mamba ? "backbone." : "model.";
    checkpoint_.config = {{"model_type", Quote(spec_.model_type)},
                          {"tie_word_embeddings", spec_.tied ? "true" : "false"}};
    Set("hidden_size", spec_.hidden_size);
    Set("num_hidden_layers", spec_.layers);
    Set("vocab_size", spec_.vocabulary_size);
    if (spec_.stop_id >= 0) Set("eos_token_id", spec_.stop_id);

    for (int index = 0; index < spec_.layers; ++index) {
      const std::string layer = absl::StrCat(root, "layers.", index, ".");
      if (mamba) Mamba2(layer);
      if (spec_.model_type == "gated_deltanet") GatedDeltaNet(layer);
      if (spec_.model_type == "gla") Gla(layer);
      if (spec_.model_type == "kimi_linear") KimiLinear(layer + "self_attn.");
    }
    // With only positive weights here, a tied head would keep predicting the token just seen.
    Uniform(root + (mamba ? "norm_f.weight" : "norm.weight"), {spec_.hidden_size},
            spec_.tied ? -1.5F : 0.5F, 1.5F);
    // Logits then have a deviation of about 2.
    Linear(root + "embeddings", spec_.vocabulary_size, spec_.hidden_size, 2);
    if (!spec_.tied) Linear("lm_head", spec_.vocabulary_size, spec_.hidden_size, 2);
  }

 private:
  void Set(const std::string& key, double value) {
    checkpoint_.config[key] = absl::StrFormat("%.17g", value);
  }

  void Uniform(const std::string& name, const Shape& shape, float low, float high) {
    // Large tensors repeat, for speed. A prime period still makes every row different.
    constexpr int64_t kPeriod = 262147;
    const int64_t count = NumElements(shape);
    std::vector<std::byte> period(std::min(count, kPeriod) * SizeOf(spec_.dtype));
    for (int64_t i = 0; i < std::min(count, kPeriod); ++i) {
      const float unit = std::ldexp(static_cast<float>(random_()), -32);
      StoreElement(spec_.dtype, std::lerp(low, high, unit), period.data(), i);
    }
    std::vector<std::byte> data(count * SizeOf(spec_.dtype));
    for (size_t at = 0; at < data.size(); at += period.size()) {
      std::copy_n(period.begin(), std::min(period.size(), data.size() - at), &data[at]);
    }
    checkpoint_.tensors[name] = {spec_.dtype, shape, std::move(data)};
  }

  void Linear(const std::string& name, int rows, int columns, float gain = 1) {
    const float bound = gain * std::sqrt(3.0F / columns);
    Uniform(name + ".weight", {rows, columns}, -bound, bound);
  }

  void Projection(const std::string& name, int rows) { Linear(name, rows, spec_.hidden_size); }

  void Filters(const std::string& name, int channels) {
    Uniform(name + ".weight", {channels, 1, spec_.taps}, -0.8F, 0.8F);
  }

  void Norm(const std::string& name, int size) { Uniform(name + ".weight", {size}, 0.5F, 1.5F); }

  void Decay(const std::string& mixer, const Shape& rates, int biases) {
    Uniform(mixer + "A_log", rates, -2, 1);
    Uniform(mixer + "dt_bias", {biases}, -3, 0);
  }

  void Qkv(const std::string& mixer, int queries, int keys, int values) {
    for (const auto& [letter, width] : {std::pair("q", queries), {"k", keys}, {"v", values}}) {
      Projection(mixer + letter + "_proj", width);
      if (spec_.taps > 0) Filters(mixer + letter + "_conv1d", width);
    }
  }

  void Mamba2(const std::string& layer) {
    Set("num_heads", spec_.value_heads);
    Set("n_groups", spec_.key_heads);
    Set("head_dim", spec_.value_dim);
    Set("state_size", spec_.key_dim);
    Set("conv_kernel", spec_.taps);
    Set("expand", 1.0 * values_ / spec_.hidden_size);
    checkpoint_.config["time_step_limit"] = "[0.0, Infinity]";

    const std::string mixer = layer + "mixer.";
    Norm(layer + "norm", spec_.hidden_size);
    Projection(mixer + "in_proj", 2 * values_ + 2 * keys_ + spec_.value_heads);
    Filters(mixer + "conv1d", values_ + 2 * keys_);
    Uniform(mixer + "conv1d.bias", {values_ + 2 * keys_}, -0.5F, 0.5F);
    Decay(mixer, {spec_.value_heads}, spec_.value_heads);
    Uniform(mixer + "D", {spec_.value_heads}, 0.5F, 1.5F);
    Norm(mixer + "norm", values_);
    Linear(mixer + "out_proj", spec_.hidden_size, values_);
  }

  // All that FLA's two models share. Returns the mixer's prefix.
  std::string FlaBlock(const std::string& layer) {
    Set("intermediate_size", spec_.mlp_size);
    Set("conv_size", spec_.taps);
    checkpoint_.config["use_short_conv"] = spec_.taps > 0 ? "true" : "false";
    Norm(layer + "attn_norm", spec_.hidden_size);
    Norm(layer + "mlp_norm", spec_.hidden_size);
    Projection(layer + "mlp.gate_proj", spec_.mlp_size);
    Projection(layer + "mlp.up_proj", spec_.mlp_size);
    Linear(layer + "mlp.down_proj", spec_.hidden_size, spec_.mlp_size);
    Projection(layer + "attn.g_proj", values_);
    Linear(layer + "attn.o_proj", spec_.hidden_size, values_);
    return layer + "attn.";
  }

  void GatedDeltaNet(const std::string& layer) {
    Set("num_heads", spec_.key_heads);
    Set("num_v_heads", spec_.value_heads);
    Set("head_dim", spec_.key_dim);
    Set("expand_v", 1.0 * spec_.value_dim / spec_.key_dim);

    const std::string mixer = FlaBlock(layer);
    Qkv(mixer, keys_, keys_, values_);
    Projection(mixer + "a_proj", spec_.value_heads);
    Projection(mixer + "b_proj", spec_.value_heads);
    Decay(mixer, {spec_.value_heads}, spec_.value_heads);
    Norm(mixer + "o_norm", spec_.value_dim);
  }

  void Gla(const std::string& layer) {
    constexpr int kRank = 16;
    const int queries = spec_.value_heads * spec_.key_dim;
    Set("num_heads", spec_.value_heads);
    Set("num_kv_heads", spec_.key_heads);
    Set("expand_k", 1.0 * queries / spec_.hidden_size);
    Set("expand_v", 1.0 * values_ / spec_.hidden_size);

    const std::string mixer = FlaBlock(layer);
    Qkv(mixer, queries, keys_, spec_.key_heads * spec_.value_dim);
    Projection(mixer + "gk_proj.0", kRank);
    Linear(mixer + "gk_proj.1", keys_, kRank);
    Uniform(mixer + "gk_proj.1.bias", {keys_}, -3, 1);
    Norm(mixer + "g_norm_swish_gate", spec_.value_dim);
  }

  void KimiLinear(const std::string& mixer) {
    const int width = spec_.value_heads * spec_.key_dim;
    checkpoint_.config["linear_attn_config"] =
        Json({{"num_heads", absl::StrCat(spec_.value_heads)},
              {"head_dim", absl::StrCat(spec_.key_dim)},
              {"short_conv_kernel_size", absl::StrCat(spec_.taps)}});

    Qkv(mixer, width, width, width);
    for (const char* gate : {"f", "g"}) {
      Projection(mixer + gate + "_a_proj", spec_.key_dim);
      Linear(mixer + gate + "_b_proj", width, spec_.key_dim);
    }
    Projection(mixer + "b_proj", spec_.value_heads);
    Decay(mixer, {1, 1, spec_.value_heads, 1}, width);
    Norm(mixer + "o_norm", spec_.key_dim);
    Linear(mixer + "o_proj", spec_.hidden_size, width);
  }

  const CheckpointSpec& spec_;
  const int keys_ = spec_.key_heads * spec_.key_dim;
  const int values_ = spec_.value_heads * spec_.value_dim;
  RandomCheckpoint& checkpoint_;
  std::mt19937 random_;
};

}  // namespace

RandomCheckpoint::RandomCheckpoint(const CheckpointSpec& spec) {
  Generator(spec, *this).Generate();
}

absl::Status RandomCheckpoint::Write(const std::filesystem::path& folder, int shards) const {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return absl::ErrnoToStatus(error.value(), folder.native());

  std::map<std::string, safetensors::Tensors> files;
  Object index;
  for (const auto& [name, tensor] : tensors) {
    const std::string file =
        shards == 1 ? "model.safetensors"
                    : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                      index.size() * shards / tensors.size() + 1, shards);
    files[file].emplace(name, safetensors::Tensor{tensor.dtype, tensor.shape, tensor.data});
    index[name] = Quote(file);
  }
  for (const auto& [file, contents] : files) {
    ABSL_RETURN_IF_ERROR(safetensors::Write(folder / file, contents, {{"format", "pt"}}));
  }
  if (shards > 1) {
    ABSL_RETURN_IF_ERROR(
        WriteJson(folder / "model.safetensors.index.json", {{"weight_map", Json(index)}}));
  }
  return WriteJson(folder / "config.json", config);
}

}  // namespace rondo::test
