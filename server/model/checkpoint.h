#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/operator.h"
#include "safetensors/safetensors.h"
#include "server/model/fingerprint.h"
#include "server/model/linear.h"
#include "server/model/quantization.h"
#include "server/model/settings.h"

namespace rondo {

// A Hugging Face folder. It maps a shard when a tensor in it is first asked for.
//
// Like Settings, it keeps its first error. From then on every read comes back empty.
class Checkpoint {
 public:
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& folder);
  // One with no tensors, in which every read comes back empty and is no error. See shapes_read().
  static Checkpoint WithoutTensors(Settings config);
  // One whose tensors are in memory, where they must outlive all that is read from it.
  static Checkpoint InMemory(Settings config, safetensors::Tensors tensors);

  // An error in the config comes first, since it would explain one in the tensors.
  absl::Status status() const;
  void Refuse(std::string_view tensor, std::string_view problem);

  const Settings& config() const { return config_; }
  const Quantization& quantization() const { return quantization_; }

  // Has and ShapeOf also find a 4-bit weight NAME, which is stored as NAME_packed.
  bool has_tensors() const { return has_tensors_; }
  bool Has(std::string_view tensor) const;
  bool HasAnyUnder(std::string_view prefix) const;
  // Empty if the tensor cannot be found.
  Shape ShapeOf(const std::string& tensor);
  // Whether both are present, with the same contents.
  bool AreEqual(const std::string& tensor, const std::string& other);

  // Shapes are compared without their dimensions of 1.
  std::vector<float> ReadValues(const std::string& tensor, const Shape& shape);
  // MODULE.weight, flattened to [first dimension, all others], and perhaps MODULE.bias. This and
  // the next also read the scales of a quantised weight.
  Linear ReadLinear(const std::string& module, const Shape& shape, bool has_bias = false);
  // Always `count` matrices, from a [count, rows, columns] tensor that is given by its whole name.
  std::vector<Linear> ReadStacked(const std::string& tensor, int count, int rows, int columns);

  const std::map<std::string, Shape>& shapes_read() const { return shapes_read_; }

  // Notes that a tensor, or all those of a module, are known to be unused.
  void Ignore(std::string name) { ignored_.insert(std::move(name)); }
  // Refuses any tensor under `prefix` that has been neither read nor ignored. Such a tensor is
  // probably part of the model, which would silently compute something else without it.
  void RefuseUnread(std::string_view prefix);

  // Passes over every tensor read so far, on all cores: checks that it is finite, and adds it under
  // its name. Calls `on_progress` on the caller's thread.
  absl::Status Scan(Fingerprint& fingerprint,
                    const std::function<void(int64_t, int64_t)>& on_progress);

  // Holding this pointer keeps the files mapped, and so keeps the tensors read from them valid.
  std::shared_ptr<const void> files() const { return shards_; }
  // For Network::release_files.
  std::function<void()> FileReleaser() const;

 private:
  using Shards = std::map<std::string, safetensors::File>;

  Checkpoint(std::filesystem::path folder, Settings config);

  static Shape Squeeze(Shape shape);

  absl::Status ListTensors();
  bool IsIgnored(std::string_view tensor) const;
  absl::StatusOr<safetensors::Tensor> Find(const std::string& tensor);
  // Without a `type`, it takes bf16, fp16 and fp32.
  std::optional<safetensors::Tensor> Read(const std::string& tensor, const Shape& shape,
                                          std::optional<safetensors::ElementType> type = {});

  std::vector<Linear> ReadMatrices(const std::string& tensor, const Shape& shape, int64_t count,
                                   int64_t rows);
  void CheckPackedShape(const std::string& tensor, const Shape& shape);
  // Checks the scales of `count` stacked matrices, and returns those of the first.
  Scales ReadScales(const std::string& tensor, Encoding encoding, int64_t count, int64_t rows,
                    int64_t columns);

  std::filesystem::path folder_;
  Settings config_;
  Quantization quantization_;
  std::map<std::string, std::string, std::less<>> shard_of_;
  std::shared_ptr<Shards> shards_ = std::make_shared<Shards>();
  bool has_tensors_ = true;
  safetensors::Tensors in_memory_;
  safetensors::Tensors read_;
  std::map<std::string, Shape> shapes_read_;
  std::map<std::string, std::string> tiles_of_;  // Tile sizes by scale tensor, for the fingerprint.
  std::set<std::string, std::less<>> ignored_;
  absl::Status status_;
};

}  // namespace rondo
