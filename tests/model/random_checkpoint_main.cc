// rondo-random-checkpoint: writes a checkpoint of any shape, for scripts and benchmarks.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <string>

#include "absl/status/status_macros.h"
#include "tests/model/random_checkpoint.h"
#include "tests/model/random_quantized.h"

namespace {

using rondo::test::RandomCheckpoint;

absl::Status WriteForConfig(const std::filesystem::path& config,
                            const std::filesystem::path& folder,
                            const rondo::test::CheckpointSpec& spec) {
  std::ifstream file(config);
  std::string json(std::istreambuf_iterator<char>(file), {});
  if (!spec.quantization.empty()) json = rondo::test::WithQuantization(json, spec.quantization);
  ABSL_ASSIGN_OR_RETURN(const RandomCheckpoint checkpoint,
                        RandomCheckpoint::ForConfig(json, spec.dtype, spec.seed));
  // A thread writes each shard.
  constexpr int64_t kShardBytes = 128 << 20;
  return checkpoint.Write(folder, std::clamp<int64_t>(checkpoint.bytes() / kShardBytes, 1, 16));
}

}  // namespace

int main(int argc, char** argv) {
  using rondo::DType;
  const std::map<std::string, DType> dtypes = {
      {"bf16", DType::kBf16}, {"fp16", DType::kFp16}, {"fp32", DType::kFp32}};
  rondo::test::CheckpointSpec spec;
  std::filesystem::path folder;
  std::filesystem::path config;
  std::string dtype = "fp32";
  std::string quantize;

  CLI::App app("Writes a checkpoint with seeded random weights.");
  app.option_defaults()->always_capture_default();
  const auto add_size = [&](const std::string& flag, int& size, const std::string& help = "") {
    app.add_option(flag, size, help)->check(CLI::PositiveNumber);
  };
  app.add_option("folder", folder)->required();
  app.add_option("--config", config,
                 "A config.json, in place of all flags but --dtype, --quantize and --seed")
      ->check(CLI::ExistingFile);
  app.add_option("--model-type", spec.model_type)
      ->check(CLI::IsMember({"mamba2", "gated_deltanet", "gla", "kimi_linear", "qwen3_5_text",
                             "granitemoehybrid", "nemotron_h", "falcon_h1", "lfm2", "olmo_hybrid",
                             "llama", "qwen3", "mamba", "falcon_mamba", "mamba3", "rwkv7"}));
  app.add_option("--dtype", dtype)->check(CLI::IsMember(dtypes));
  app.add_option("--quantize", quantize,
                 "Stores the usual matrices in FP8 blocks, or in groups of 4 bits")
      ->check(CLI::IsMember(rondo::test::UsualQuantizations()));
  add_size("--layers", spec.layers);
  add_size("--hidden-size", spec.hidden_size);
  add_size("--vocabulary-size", spec.vocabulary_size);
  add_size("--key-heads", spec.key_heads, "Mamba-2's groups");
  add_size("--value-heads", spec.value_heads);
  add_size("--key-dim", spec.key_dim, "Mamba-2's state size");
  add_size("--value-dim", spec.value_dim);
  add_size("--mlp-size", spec.mlp_size);
  add_size("--attention-heads", spec.attention_heads);
  add_size("--attention-key-heads", spec.attention_key_heads);
  add_size("--attention-dim", spec.attention_dim);
  add_size("--window", spec.window, "Of qwen3");
  add_size("--max-context-tokens", spec.max_context_tokens);
  app.add_option("--taps", spec.taps)->check(CLI::NonNegativeNumber);
  app.add_flag("--tied", spec.tied);
  app.add_option("--stop-id", spec.stop_id);
  app.add_option("--seed", spec.seed);
  CLI11_PARSE(app, argc, argv);

  spec.dtype = dtypes.at(dtype);
  if (!quantize.empty()) spec.quantization = rondo::test::UsualQuantizations().at(quantize);
  absl::Status status;
  try {
    status = config.empty() ? RandomCheckpoint(spec).Write(folder)
                            : WriteForConfig(config, folder, spec);
  } catch (const absl::BadStatusOrAccess& error) {
    status = error.status();
  }
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
