// rondo-random-checkpoint: writes a checkpoint of any shape, for scripts and benchmarks.
#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>
#include <map>
#include <string>

#include "tests/model/random_checkpoint.h"

int main(int argc, char** argv) {
  using rondo::DType;
  const std::map<std::string, DType> dtypes = {
      {"bf16", DType::kBf16}, {"fp16", DType::kFp16}, {"fp32", DType::kFp32}};
  rondo::test::CheckpointSpec spec;
  std::filesystem::path folder;
  std::string dtype = "fp32";

  CLI::App app("Writes a checkpoint with seeded random weights.");
  app.option_defaults()->always_capture_default();
  const auto add_size = [&](const std::string& flag, int& size, const std::string& help = "") {
    app.add_option(flag, size, help)->check(CLI::PositiveNumber);
  };
  app.add_option("folder", folder)->required();
  app.add_option("--model-type", spec.model_type)
      ->check(CLI::IsMember({"mamba2", "gated_deltanet", "gla", "kimi_linear"}));
  app.add_option("--dtype", dtype)->check(CLI::IsMember(dtypes));
  add_size("--layers", spec.layers);
  add_size("--hidden-size", spec.hidden_size);
  add_size("--vocabulary-size", spec.vocabulary_size);
  add_size("--key-heads", spec.key_heads, "Mamba-2's groups");
  add_size("--value-heads", spec.value_heads);
  add_size("--key-dim", spec.key_dim, "Mamba-2's state size");
  add_size("--value-dim", spec.value_dim);
  add_size("--mlp-size", spec.mlp_size);
  app.add_option("--taps", spec.taps)->check(CLI::NonNegativeNumber);
  app.add_flag("--tied", spec.tied);
  app.add_option("--stop-id", spec.stop_id);
  app.add_option("--seed", spec.seed);
  CLI11_PARSE(app, argc, argv);

  spec.dtype = dtypes.at(dtype);
  const absl::Status status = rondo::test::RandomCheckpoint(spec).Write(folder);
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
