// Makes models of Hugging Face checkpoint folders. docs/models.md lists what they may hold.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/dtype.h"
#include "safetensors/safetensors.h"
#include "server/model/model.h"

namespace rondo {

struct LoadOptions {
  bool Speculates() const { return speculation && drafts && same_bits; }

  std::filesystem::path checkpoint;
  std::optional<DType> dtype;  // By default, that of the checkpoint's projections.
  bool drafts = true;
  bool same_bits = true;
  bool prefix_cache = true;  // This and the next are only for a language model.
  bool speculation = true;   // It needs `drafts` and `same_bits`, and is off without them.
  // The context limit of a language model with attention: positive, and at most the checkpoint's
  // own limit, which is the default. A model without attention has no limit, and ignores this.
  std::optional<int64_t> max_context_tokens;
  // Called on the loading thread as the weights are read for the fingerprint, once all are checked.
  std::function<void(int64_t bytes_done, int64_t bytes_total)> on_progress = [](int64_t, int64_t) {
  };
  // Called before the weights are read, to check that they will fit. An error stops the load.
  std::function<absl::Status(const Network&)> reserve = [](const Network&) {
    return absl::OkStatus();
  };
};

// The model maps the checkpoint's files, which must not change until a back end has loaded it. An
// error names the file, and the key or tensor at fault.
absl::StatusOr<Model> LoadLanguageModel(std::string name, const LoadOptions& options);

// The mixer of one layer, counted from 0. Reads no other tensor, and opens no other shard.
absl::StatusOr<Model> LoadLayer(std::string name, int index, const LoadOptions& options);

// The tensors that LoadLanguageModel would read for the text of a config.json, by their usual
// names.
absl::StatusOr<std::map<std::string, Shape>> TensorsOfLanguageModel(const std::string& config);

// The network for the text of a config.json and tensors in memory, which must outlive it. Their
// values are not checked.
absl::StatusOr<Network> NetworkOfLanguageModel(const std::string& config,
                                               safetensors::Tensors tensors);

}  // namespace rondo
