#include "tests/bench/model/random_network.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/backend/cuda/handles.h"
#include "server/model/load.h"
#include "tests/model/random_quantized.h"

namespace rondo::bench {
namespace {

constexpr DType kDType = DType::kBf16;
constexpr int64_t kPeriod = 1'048'573;  // Of the matrices' values. A prime, so that rows differ.

std::vector<std::byte> Uniform(int64_t count, float low, float high, std::mt19937& random) {
  std::uniform_real_distribution<float> uniform(low, high);
  std::vector<std::byte> bytes(count * SizeOf(kDType));
  for (int64_t i = 0; i < count; ++i) StoreElement(kDType, uniform(random), bytes.data(), i);
  return bytes;
}

class RandomTensors {
 public:
  absl::Status Allocate(int64_t largest_elements) {
    const int64_t bytes = (largest_elements + kPeriod) * SizeOf(kDType);
    ABSL_ASSIGN_OR_RETURN(matrices_, cuda::AllocatePinned<std::byte>(bytes, "random weights"));
    // A product of 2,048 inputs keeps their size, and the models' norms make up for the others.
    const float bound = std::sqrt(3.0F / 2048);
    const std::vector<std::byte> period = Uniform(kPeriod, -bound, bound, random_);
    for (int64_t at = 0; at < bytes; at += std::ssize(period)) {
      std::memcpy(&matrices_[at], period.data(), std::min<int64_t>(std::ssize(period), bytes - at));
    }
    return absl::OkStatus();
  }

  safetensors::Tensor Make(const std::string& name, const Shape& shape) {
    const int64_t count = NumElements(shape);
    if (shape.size() > 1 && name.find("conv") == std::string::npos) {
      const auto first = static_cast<int64_t>(random_() % kPeriod) / 128 * 128;
      return {kDType, shape, std::span(&matrices_[first * SizeOf(kDType)], count * SizeOf(kDType))};
    }
    // A router's bias would send all tokens to the same experts.
    if (name.ends_with("correction_bias")) {
      return {kDType, shape, vectors_.emplace_back(count * SizeOf(kDType))};
    }
    const bool negative = name.ends_with("A_log") || name.ends_with("dt_bias");
    return {kDType, shape,
            vectors_.emplace_back(Uniform(count, negative ? -3.0F : -0.8F, 0.8F, random_))};
  }

  // Adds the tensors that stand for a quantised weight. All weights have the same codes.
  void AddQuantized(const std::string& name, const Shape& shape, const Quantization& quantization,
                    safetensors::Tensors& tensors) {
    std::map<std::string, test::RandomCheckpoint::Tensor> parts;
    test::AddQuantized(name, shape, quantization, std::sqrt(3.0F / shape.back()), random_, parts);
    for (const auto& [part_name, part] : parts) {
      const size_t bytes = NumElements(part.shape) * part.dtype.bits() / 8;
      const bool codes = part_name == name || part_name.ends_with("_packed");
      if (codes && bytes <= codes_.size()) {
        tensors[part_name] = {part.dtype, part.shape, codes_.first(bytes)};
        continue;
      }
      std::vector<std::byte>& data = vectors_.emplace_back(bytes);
      for (size_t at = 0; at < bytes; at += part.data.size()) {
        std::memcpy(&data[at], part.data.data(), std::min(part.data.size(), bytes - at));
      }
      tensors[part_name] = {part.dtype, part.shape, data};
      if (codes) codes_ = data;
    }
  }

 private:
  std::span<const std::byte> codes_;
  std::mt19937 random_;
  cuda::PinnedArray<std::byte> matrices_;
  std::vector<std::vector<std::byte>> vectors_;
};

}  // namespace

absl::StatusOr<Network> RandomNetwork(const std::filesystem::path& config,
                                      const std::string& quantize) {
  std::ifstream file(config);
  if (!file) return absl::NotFoundError(absl::StrCat("cannot read ", config.native()));
  std::string text(std::istreambuf_iterator<char>(file), {});
  if (!quantize.empty())
    text = test::WithQuantization(text, test::UsualQuantizations().at(quantize));
  ABSL_ASSIGN_OR_RETURN(const Settings settings, Settings::Parse(text, config));
  const Quantization quantization = ReadQuantization(settings);

  ABSL_ASSIGN_OR_RETURN(const auto shapes, TensorsOfLanguageModel(text));
  int64_t largest = 0;
  for (const auto& [name, shape] : shapes) largest = std::max(largest, NumElements(shape));
  const auto tensors = std::make_shared<RandomTensors>();
  ABSL_RETURN_IF_ERROR(tensors->Allocate(largest));
  safetensors::Tensors made;
  for (const auto& [name, shape] : shapes) {
    if (!quantization.schemes.empty() && test::IsUsuallyQuantized(name, shape)) {
      tensors->AddQuantized(name, shape, quantization, made);
    } else {
      made[name] = tensors->Make(name, shape);
    }
  }
  ABSL_ASSIGN_OR_RETURN(Network network, NetworkOfLanguageModel(text, std::move(made)));
  network.files = tensors;
  // Random layers soon make all tokens alike, which would then choose the same experts. Beside so
  // large an embedding they change little, and each token chooses independently.
  network.vocabulary->embedding_scale = 1e5;
  return network;
}

}  // namespace rondo::bench
