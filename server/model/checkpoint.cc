#include "server/model/checkpoint.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <limits>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/range_check.h"
#include "kernels/cpu/vectors.h"
#include "server/base/task_pool.h"
#include "server/model/model.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr char kSingleFile[] = "model.safetensors";
constexpr char kIndexFile[] = "model.safetensors.index.json";
constexpr char kModelOptFile[] = "hf_quant_config.json";

// A broken link counts, so that opening it reports the cause.
bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// Rondo never quantises the KV cache, so it ignores a checkpoint's scales for that.
bool IsCacheScale(std::string_view tensor) {
  return std::ranges::any_of(
      std::array{".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point"},
      [&](const char* suffix) { return tensor.ends_with(suffix); });
}

std::optional<int64_t> FindNotFinite(const safetensors::Tensor& tensor) {
  constexpr float kMax = std::numeric_limits<float>::max();
  if (tensor.dtype == safetensors::ElementType::Fp8()) return cpu::FindFp8Nan(tensor.data);
  const std::optional<DType> dtype = tensor.dtype.AsDType();
  return dtype ? cpu::FindOutOfRange(*dtype, tensor.data, -kMax, kMax) : std::nullopt;
}

}  // namespace

Shape Checkpoint::Squeeze(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Checkpoint::Checkpoint(fs::path folder, Settings config)
    : folder_(std::move(folder)),
      config_(std::move(config)),
      quantization_(ReadQuantization(config_)) {}

absl::StatusOr<Checkpoint> Checkpoint::Open(const fs::path& folder) {
  ABSL_ASSIGN_OR_RETURN(Settings config, Settings::Read(folder / "config.json"));
  Checkpoint checkpoint(folder, std::move(config));
  ABSL_RETURN_IF_ERROR(checkpoint.status());
  if (checkpoint.quantization_.schemes.empty() && Exists(folder / kModelOptFile)) {
    ABSL_ASSIGN_OR_RETURN(const Settings settings, Settings::Read(folder / kModelOptFile));
    checkpoint.quantization_.schemes = ReadModelOptSchemes(settings);
    ABSL_RETURN_IF_ERROR(settings.status());
  }
  ABSL_RETURN_IF_ERROR(checkpoint.ListTensors());
  return checkpoint;
}

Checkpoint Checkpoint::WithoutTensors(Settings config) {
  Checkpoint checkpoint("", std::move(config));
  checkpoint.has_tensors_ = false;
  return checkpoint;
}

Checkpoint Checkpoint::InMemory(Settings config, safetensors::Tensors tensors) {
  Checkpoint checkpoint("", std::move(config));
  for (const auto& [name, tensor] : tensors) checkpoint.shard_of_[name] = "";
  checkpoint.in_memory_ = std::move(tensors);
  return checkpoint;
}

absl::Status Checkpoint::ListTensors() {
  if (Exists(folder_ / kSingleFile)) {
    ABSL_ASSIGN_OR_RETURN(safetensors::File file, safetensors::File::Open(folder_ / kSingleFile));
    for (const auto& [name, tensor] : file.tensors()) shard_of_[name] = kSingleFile;
    shards_->emplace(kSingleFile, std::move(file));
    return absl::OkStatus();
  }
  if (Exists(folder_ / kIndexFile)) {
    ABSL_ASSIGN_OR_RETURN(const Settings index, Settings::Read(folder_ / kIndexFile));
    shard_of_ = index.TextsByName("weight_map");
    for (const auto& [name, shard] : shard_of_) {
      if (fs::path(shard).has_parent_path()) {
        index.Refuse(name, absl::StrCat("is in '", shard, "', which is not a file of the folder"));
      }
    }
    return index.status();
  }
  for (const char* pickle : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (Exists(folder_ / pickle)) {
      return absl::InvalidArgumentError(
          absl::StrCat(folder_.native(), " has its weights only as a pickle (", pickle,
                       "), which takes Python to read. Convert them to safetensors"));
    }
  }
  return absl::NotFoundError(
      absl::StrCat(folder_.native(), " has neither ", kSingleFile, " nor ", kIndexFile));
}

absl::Status Checkpoint::status() const {
  return config_.status().ok() ? status_ : config_.status();
}

void Checkpoint::Refuse(std::string_view tensor, std::string_view problem) {
  status_.Update(absl::InvalidArgumentError(
      absl::StrCat(folder_.native(), ": tensor '", absl::CHexEscape(tensor), "' ", problem)));
}

bool Checkpoint::Has(std::string_view tensor) const {
  return shard_of_.contains(tensor) || shard_of_.contains(absl::StrCat(tensor, "_packed"));
}

bool Checkpoint::HasAnyUnder(std::string_view prefix) const {
  const auto next = shard_of_.lower_bound(prefix);
  return next != shard_of_.end() && next->first.starts_with(prefix);
}

Shape Checkpoint::ShapeOf(const std::string& tensor) {
  const absl::StatusOr<safetensors::Tensor> found = Find(tensor);
  if (found.ok()) return found->shape;
  Shape packed = Has(tensor) ? ShapeOf(tensor + "_packed") : Shape();
  if (!packed.empty()) packed.back() *= 8;
  return packed;
}

bool Checkpoint::AreEqual(const std::string& tensor, const std::string& other) {
  const absl::StatusOr<safetensors::Tensor> a = Find(tensor);
  const absl::StatusOr<safetensors::Tensor> b = Find(other);
  return a.ok() && b.ok() && a->dtype == b->dtype && std::ranges::equal(a->data, b->data);
}

absl::StatusOr<safetensors::Tensor> Checkpoint::Find(const std::string& tensor) {
  const auto missing = [&](const fs::path& where) {
    return absl::NotFoundError(absl::StrCat(where.native(), ": tensor '", tensor, "' is missing"));
  };
  if (!shard_of_.contains(tensor)) return missing(folder_);
  if (!in_memory_.empty()) return in_memory_.at(tensor);
  const std::string& shard = shard_of_.at(tensor);
  if (!shards_->contains(shard)) {
    ABSL_ASSIGN_OR_RETURN(safetensors::File file, safetensors::File::Open(folder_ / shard));
    shards_->emplace(shard, std::move(file));
  }
  const safetensors::File& file = shards_->at(shard);
  if (!file.tensors().contains(tensor)) return missing(folder_ / shard);
  return file.Find(tensor);
}

std::optional<safetensors::Tensor> Checkpoint::Read(const std::string& tensor, const Shape& shape,
                                                    std::optional<safetensors::ElementType> type) {
  if (!status().ok()) return std::nullopt;
  shapes_read_[tensor] = shape;
  if (!has_tensors_) return std::nullopt;
  const absl::StatusOr<safetensors::Tensor> found = Find(tensor);
  if (!found.ok()) {
    status_ = found.status();
    return std::nullopt;
  }
  if (type ? found->dtype != *type : !found->dtype.AsDType()) {
    Refuse(tensor, absl::StrCat("is ", found->dtype.name(), ", not ",
                                type ? type->name() : "BF16, F16 or F32"));
    return std::nullopt;
  }
  if (Squeeze(found->shape) != Squeeze(shape)) {
    Refuse(tensor, absl::StrCat("has shape ", DescribeShape(found->shape),
                                ", but config.json implies ", DescribeShape(shape)));
    return std::nullopt;
  }
  read_.emplace(tensor, *found);
  return *found;
}

std::vector<float> Checkpoint::ReadValues(const std::string& tensor, const Shape& shape) {
  const std::optional<safetensors::Tensor> found = Read(tensor, shape);
  if (!found) return {};
  std::vector<float> values(NumElements(shape));
  cpu::Widen(*found->dtype.AsDType(), found->data.data(), values);
  return values;
}

std::function<void()> Checkpoint::FileReleaser() const {
  return [shards = shards_] {
    for (const auto& [name, file] : *shards) file.ReleasePages();
  };
}

bool Checkpoint::IsIgnored(std::string_view tensor) const {
  if (!quantization_.schemes.empty() && IsCacheScale(tensor)) return true;
  for (size_t dot = 0; dot != std::string_view::npos; tensor = tensor.substr(0, dot)) {
    if (ignored_.contains(tensor)) return true;
    dot = tensor.rfind('.');
  }
  return false;
}

void Checkpoint::RefuseUnread(std::string_view prefix) {
  const auto check = [&](const std::string& name) {
    if (!status().ok() || !name.starts_with(prefix) || read_.contains(name) || IsIgnored(name))
      return;
    Refuse(name, "is no part of the model that config.json describes");
  };
  for (const auto& [name, shard] : shard_of_) check(name);
  // A shard may hold more than the index says.
  for (const auto& [shard, file] : *shards_) {
    for (const auto& [name, tensor] : file.tensors()) check(name);
  }
}

absl::Status Checkpoint::Scan(Fingerprint& fingerprint,
                              const std::function<void(int64_t, int64_t)>& on_progress) {
  struct Scanned {
    std::optional<int64_t> not_finite;
    Fingerprint fingerprint;
  };
  // More threads than this would only wait for memory or for the disk.
  constexpr unsigned kMaxThreads = 16;
  std::atomic<bool> refused = false;
  TaskPool pool("rondo-scan", std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads));
  std::vector<std::future<Scanned>> results;
  int64_t total = 0;
  for (const auto& entry : read_) {
    total += std::ssize(entry.second.data);
    std::packaged_task<Scanned()> task([this, &entry, &refused] {
      if (refused) return Scanned{};
      const auto& [name, tensor] = entry;
      const std::optional<DType> dtype = tensor.dtype.AsDType();
      std::string format(dtype ? NameOf(*dtype) : tensor.dtype.name());
      if (tiles_of_.contains(name)) absl::StrAppend(&format, " ", tiles_of_.at(name));
      Scanned scanned = {.not_finite = FindNotFinite(tensor)};
      scanned.fingerprint.AddTensor(name, format, tensor.data);
      return scanned;
    });
    results.push_back(task.get_future());
    pool.Post(std::move(task));
  }

  int64_t done = 0;
  auto result = results.begin();
  for (const auto& [name, tensor] : read_) {
    Scanned scanned = (result++)->get();
    if (scanned.not_finite) {
      Refuse(name, absl::StrCat("is not finite at index ", *scanned.not_finite));
      refused = true;
      break;
    }
    fingerprint.Merge(std::move(scanned.fingerprint));
    done += std::ssize(tensor.data);
    on_progress(done, total);
  }
  return status();
}

}  // namespace rondo
