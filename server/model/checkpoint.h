#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/operator.h"
#include "safetensors/safetensors.h"
#include "server/model/fingerprint.h"
#include "server/model/linear.h"
#include "server/model/settings.h"

namespace rondo {

// A Hugging Face folder. It maps a shard when a tensor in it is first asked for.
//
// Like Settings, it keeps its first error. From then on every read comes back empty.
class Checkpoint {
 public:
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);

  // An error in the config comes first, since it would explain one in the tensors.
  absl::Status status() const;
  void Refuse(std::string_view tensor, std::string_view problem);

  const Settings& config() const { return config_; }

  bool Has(std::string_view tensor) const;
  bool HasAnyUnder(std::string_view prefix) const;
  // Whether both are present, with the same contents.
  bool AreEqual(const std::string& tensor, const std::string& other);

  // Shapes are compared without their dimensions of 1.
  std::vector<float> ReadValues(const std::string& tensor, const Shape& shape);
  // MODULE.weight, with its later dimensions as columns, and perhaps MODULE.bias.
  Linear ReadLinear(const std::string& module, const Shape& shape, bool has_bias = false);

  // Passes over every tensor read so far: checks that it is finite, and adds it under its name.
  absl::Status Scan(Fingerprint& fingerprint,
                    const std::function<void(int64_t, int64_t)>& on_progress);

  // Keeps what has been read valid.
  std::shared_ptr<const void> files() const { return shards_; }

 private:
  using Shards = std::map<std::string, safetensors::File>;

  Checkpoint(std::filesystem::path folder, Settings config);

  absl::Status ListTensors();
  absl::StatusOr<safetensors::Tensor> Find(const std::string& tensor);
  std::optional<safetensors::Tensor> Read(const std::string& tensor, const Shape& shape);

  std::filesystem::path folder_;
  Settings config_;
  std::map<std::string, std::string, std::less<>> shard_of_;
  std::shared_ptr<Shards> shards_ = std::make_shared<Shards>();
  safetensors::Tensors read_;
  absl::Status status_;
};

}  // namespace rondo
