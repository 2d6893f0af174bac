// Seeded random checkpoints, in the form that transformers or FLA saves, for tests and benchmarks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/operator.h"
#include "safetensors/element_type.h"

namespace rondo::test {

struct CheckpointSpec {
  // Without attention: "mamba2", "gated_deltanet", "gla", "mamba", "falcon_mamba", "mamba3" and
  // "rwkv7". The heads of the last two have `attention_dim` channels.
  // With attention in the odd layers: "qwen3_5_text", "granitemoehybrid", "olmo_hybrid" and "lfm2".
  // With a cycle of a recurrence, attention and an MLP: "nemotron_h".
  // With attention in every layer: "falcon_h1", "llama", "qwen3" and "echo".
  // Only for loading single layers, unless it has experts: "kimi_linear".
  std::string model_type = "mamba2";
  DType dtype = DType::kFp32;
  int layers = 2;
  int hidden_size = 64;
  int vocabulary_size = 101;
  int key_heads = 2;    // Mamba-2's groups. GLA's num_kv_heads. Kimi Linear ignores it.
  int value_heads = 4;  // A multiple of key_heads.
  int key_dim = 16;     // Mamba-2's state size.
  int value_dim = 32;   // Kimi Linear ignores it.
  int taps = 4;         // GLA may have 0.
  int mimo_rank = 0;
  int mlp_size = 96;
  bool tied = false;
  int stop_id = -1;  // None, if negative.
  uint32_t seed = 1;

  // Of attention.
  int attention_heads = 4;
  int attention_key_heads = 2;
  int attention_dim = 32;
  int window = 0;  // "echo" has one, and "qwen3" in all layers but the first.
  int max_context_tokens = 4096;
  bool mtp = false;  // Only "qwen3_5_text" has an MTP head.

  // With experts, "kimi_linear" is a whole model, and "nemotron_h" has them in place of its MLPs.
  // "qwen3_5_moe_text", "qwen3_next" and "lfm2_moe" need some.
  int experts = 0;
  int chosen_experts = 2;

  std::string quantization;  // The JSON of a `quantization_config`, or empty.
};

// In memory, where a test can damage it.
struct RandomCheckpoint {
  struct Tensor {
    safetensors::ElementType dtype = DType::kFp32;
    Shape shape;
    std::vector<std::byte> data;  // If shorter than the shape needs, Write repeats it.
  };

  // Weights are scaled so that activations stay near 1, and heads forget at many speeds. Throws
  // absl::BadStatusOrAccess for a model with attention whose sizes the server would refuse.
  explicit RandomCheckpoint(const CheckpointSpec& spec);

  // For the text of any config.json that the server takes as a language model. With a
  // `quantization_config`, the usual matrices are quantised by its first scheme.
  static absl::StatusOr<RandomCheckpoint> ForConfig(const std::string& json, DType dtype,
                                                    uint32_t seed);

  int64_t bytes() const;

  // Creates the folder. Several shards divide the tensors in the order of their names, and are
  // written at the same time.
  absl::Status Write(const std::filesystem::path& folder, int shards = 1) const;

  std::map<std::string, std::string> config;  // The values are JSON.
  std::map<std::string, Tensor> tensors;

 private:
  RandomCheckpoint() = default;

  std::string config_text_;  // If there is any, it is written in place of `config`.
};

}  // namespace rondo::test
