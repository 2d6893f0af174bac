#include "tests/model/random_checkpoint.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <future>
#include <random>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/round_up.h"
#include "server/model/load.h"
#include "tests/model/random_quantized.h"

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

absl::Status WriteText(const std::filesystem::path& path, const std::string& text) {
  if (std::ofstream(path) << text << '\n' << std::flush) return absl::OkStatus();
  return absl::UnknownError(absl::StrCat("cannot write ", path.native()));
}

using Tensor = RandomCheckpoint::Tensor;

int64_t BytesOf(const Tensor& tensor) {
  return NumElements(tensor.shape) * tensor.dtype.bits() / 8;
}

// safetensors::Write would need every tensor whole in memory.
absl::Status WriteShard(const std::filesystem::path& path,
                        const std::map<std::string, const Tensor*>& tensors) {
  Object entries = {{"__metadata__", R"({"format": "pt"})"}};
  int64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const int64_t begin = std::exchange(offset, offset + BytesOf(*tensor));
    entries[name] = Json({{"dtype", Quote(std::string(tensor->dtype.name()))},
                          {"shape", DescribeShape(tensor->shape)},
                          {"data_offsets", DescribeShape({begin, offset})}});
  }
  std::string header = Json(entries);
  header.resize(RoundUp(header.size(), sizeof(uint64_t)), ' ');
  const uint64_t length = header.size();

  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header;
  for (const auto& [name, tensor] : tensors) {
    const int64_t period = std::ssize(tensor->data);
    for (int64_t left = BytesOf(*tensor); left > 0; left -= period) {
      file.write(reinterpret_cast<const char*>(tensor->data.data()), std::min(left, period));
    }
  }
  if (file.flush()) return absl::OkStatus();
  return absl::UnknownError(absl::StrCat("cannot write ", path.native()));
}

Tensor UniformTensor(DType dtype, const Shape& shape, float low, float high, std::mt19937& random) {
  // Large tensors repeat, for speed. A prime period still makes every row different.
  constexpr int64_t kPeriod = 262147;
  const int64_t count = std::min(NumElements(shape), kPeriod);
  std::vector<std::byte> data(count * SizeOf(dtype));
  for (int64_t i = 0; i < count; ++i) {
    const float unit = static_cast<float>(random()) * 0x1p-32F;
    StoreElement(dtype, std::lerp(low, high, unit), data.data(), i);
  }
  return {dtype, shape, std::move(data)};
}

// The range of a tensor's values, by what its name and shape say that it is.
std::pair<float, float> RangeOf(const std::string& name, const Shape& shape, bool tied,
                                bool norms_add_one) {
  const bool in_layer = absl::StrContains(name, ".layers.") || absl::StrContains(name, ".blocks.");
  if (name.ends_with("A_log")) return {-2, 1};
  if (name.ends_with("dt_bias")) return {-3, 0};
  if (name.ends_with("bias")) return {-0.5, 0.5};
  if (shape.size() == 3 && shape[1] == 1) return {-0.8, 0.8};
  if (shape.size() >= 2) {
    const float bound = (in_layer ? 1.0F : 2.0F) * std::sqrt(3.0F / shape.back());
    return {-bound, bound};
  }
  const float offset = norms_add_one && !absl::StrContains(name, "linear_attn") ? 1 : 0;
  return {(tied && !in_layer ? -1.5F : 0.5F) - offset, 1.5F - offset};
}

// The config of any model that Generator does not write. Each architecture ignores the keys of the
// others.
Object GenericConfig(const CheckpointSpec& spec) {
  Object config = {{"model_type", Quote(spec.model_type)},
                   {"tie_word_embeddings", spec.tied ? "true" : "false"}};
  const auto set = [&](std::initializer_list<const char*> keys, double value) {
    for (const char* key : keys) config[key] = absl::StrFormat("%.17g", value);
  };
  const int inner = spec.value_heads * spec.value_dim;
  set({"hidden_size"}, spec.hidden_size);
  set({"num_hidden_layers"}, spec.layers);
  set({"vocab_size"}, spec.vocabulary_size);
  if (spec.stop_id >= 0) set({"eos_token_id"}, spec.stop_id);
  if (spec.mtp) set({"mtp_num_hidden_layers"}, 1);
  set({"intermediate_size", "shared_intermediate_size"}, spec.mlp_size);
  set({"num_attention_heads"}, spec.attention_heads);
  set({"num_key_value_heads"}, spec.attention_key_heads);
  set({"head_dim"}, spec.attention_dim);
  set({"max_position_embeddings"}, spec.max_context_tokens);
  set({"linear_num_key_heads", "mamba_n_groups"}, spec.key_heads);
  set({"linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"}, spec.value_heads);
  set({"linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size"}, spec.key_dim);
  set({"linear_value_head_dim", "mamba_head_dim"}, spec.value_dim);
  set({"linear_conv_kernel_dim", "mamba_d_conv", "conv_L_cache"}, spec.taps);
  set({"mamba_d_ssm"}, inner);
  set({"mamba_expand"}, 1.0 * inner / spec.hidden_size);
  set({"num_local_experts"}, spec.experts);
  if (spec.experts > 0) {
    set({"num_experts"}, spec.experts);
    set({"num_experts_per_tok"}, spec.chosen_experts);
    set({"moe_intermediate_size", "shared_expert_intermediate_size",
         "moe_shared_expert_intermediate_size"},
        spec.mlp_size);
    set({"num_dense_layers"}, 1);
    set({"linear_num_heads"}, spec.value_heads);
    set({"linear_head_dim"}, spec.key_dim);
    set({"kv_lora_rank", "qk_nope_head_dim", "v_head_dim"}, spec.attention_dim);
  }
  set({"attention_multiplier"}, 1 / std::sqrt(spec.attention_dim));
  set({"embedding_multiplier", "logits_scaling", "ssm_in_multiplier"}, 1.25);
  set({"residual_multiplier", "ssm_out_multiplier", "attention_in_multiplier"}, 0.75);
  set({"lm_head_multiplier", "attention_out_multiplier"}, 0.875);
  config["mlp_multipliers"] = "[1.25, 0.75]";

  if (spec.model_type == "qwen3" && spec.window > 0) {
    config["use_sliding_window"] = "true";
    set({"sliding_window"}, spec.window);
    set({"max_window_layers"}, 1);
  }
  if (spec.model_type == "echo") {
    set({"num_heads"}, spec.attention_heads);
    set({"window_size"}, spec.window);
  }
  if (spec.mimo_rank > 0) {
    config["is_mimo"] = "true";
    set({"mimo_rank"}, spec.mimo_rank);
  }
  for (const char* without_layer_types :
       {"echo", "falcon_h1", "falcon_mamba", "llama", "mamba", "mamba3", "qwen3", "rwkv7"}) {
    if (spec.model_type == without_layer_types) return config;
  }
  std::vector<std::string> cycle = {
      spec.model_type.starts_with("lfm2") ? "conv" : "linear_attention", "full_attention"};
  if (spec.model_type == "nemotron_h") cycle.emplace_back(spec.experts > 0 ? "moe" : "mlp");
  std::vector<std::string> types(spec.layers);
  for (size_t i = 0; i < types.size(); ++i) types[i] = Quote(cycle[i % cycle.size()]);
  config["layer_types"] = absl::StrCat("[", absl::StrJoin(types, ", "), "]");
  return config;
}

// Writes "mamba2", "gated_deltanet", "gla" and "kimi_linear" without experts. It names their
// tensors itself, whereas ForConfig asks the loader for the names.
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
    checkpoint_.tensors[name] = UniformTensor(spec_.dtype, shape, low, high, random_);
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
  for (const char* type : {"mamba2", "gated_deltanet", "gla", "kimi_linear"}) {
    if (spec.model_type != type || spec.experts > 0) continue;
    Generator(spec, *this).Generate();
    if (spec.quantization.empty()) return;
    config["quantization_config"] = spec.quantization;
    tensors = ForConfig(Json(config), spec.dtype, spec.seed).value().tensors;
    return;
  }
  config = GenericConfig(spec);
  if (!spec.quantization.empty()) config["quantization_config"] = spec.quantization;
  tensors = ForConfig(Json(config), spec.dtype, spec.seed).value().tensors;
}

absl::StatusOr<RandomCheckpoint> RandomCheckpoint::ForConfig(const std::string& json, DType dtype,
                                                             uint32_t seed) {
  ABSL_ASSIGN_OR_RETURN(const auto shapes, TensorsOfLanguageModel(json));
  const bool tied = !shapes.contains("lm_head.weight");
  const bool norms_add_one =
      absl::StrContains(json, "\"qwen3_5") || absl::StrContains(json, "\"qwen3_next");
  ABSL_ASSIGN_OR_RETURN(const Settings settings, Settings::Parse(json, "config.json"));
  const Quantization quantization = ReadQuantization(settings);
  RandomCheckpoint checkpoint;
  checkpoint.config_text_ = json;
  std::mt19937 random(seed);
  for (const auto& [name, shape] : shapes) {
    const auto [low, high] = RangeOf(name, shape, tied, norms_add_one);
    if (!quantization.schemes.empty() && IsUsuallyQuantized(name, shape)) {
      const float bound = std::sqrt(3.0F / shape.back());
      AddQuantized(name, shape, quantization, bound, random, checkpoint.tensors);
    } else {
      checkpoint.tensors[name] = UniformTensor(dtype, shape, low, high, random);
    }
  }
  return checkpoint;
}

int64_t RandomCheckpoint::bytes() const {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += BytesOf(tensor);
  return bytes;
}

absl::Status RandomCheckpoint::Write(const std::filesystem::path& folder, int shards) const {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return absl::ErrnoToStatus(error.value(), folder.native());

  std::map<std::string, std::map<std::string, const Tensor*>> files;
  Object index;
  for (const auto& [name, tensor] : tensors) {
    const std::string file =
        shards == 1 ? "model.safetensors"
                    : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                      index.size() * shards / tensors.size() + 1, shards);
    files[file].emplace(name, &tensor);
    index[name] = Quote(file);
  }
  std::vector<std::future<absl::Status>> writes;
  writes.reserve(files.size());
  for (const auto& [file, contents] : files) {
    writes.push_back(std::async(std::launch::async, WriteShard, folder / file, contents));
  }
  for (std::future<absl::Status>& write : writes) ABSL_RETURN_IF_ERROR(write.get());
  if (shards > 1) {
    ABSL_RETURN_IF_ERROR(
        WriteText(folder / "model.safetensors.index.json", Json({{"weight_map", Json(index)}})));
  }
  return WriteText(folder / "config.json", config_text_.empty() ? Json(config) : config_text_);
}

}  // namespace rondo::test
