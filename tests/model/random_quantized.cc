#include "tests/model/random_quantized.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/match.h"
#include "kernels/round_up.h"

namespace rondo::test {
namespace {

using safetensors::ElementType;

// A tensor whose data repeats with a short prime period, since experts make many thousands.
template <typename Fill>
RandomCheckpoint::Tensor Repeating(ElementType dtype, const Shape& shape, int64_t period,
                                   Fill fill) {
  const int64_t size = dtype.bits() / 8;
  std::vector<std::byte> data(std::min(NumElements(shape), period) * size);
  for (size_t at = 0; at < data.size(); at += size) fill(&data[at]);
  return {dtype, shape, std::move(data)};
}

}  // namespace

const std::map<std::string, std::string>& UsualQuantizations() {
  static const std::map<std::string, std::string> configs = {
      {"fp8", R"({"quant_method": "fp8", "weight_block_size": [128, 128]})"},
      {"int4", R"({"quant_method": "compressed-tensors", "format": "pack-quantized",
                   "config_groups": {"group_0": {"targets": ["Linear"], "weights": {
                       "type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}}}})"}};
  return configs;
}

std::string WithQuantization(const std::string& config, const std::string& quantization_config) {
  return config.substr(0, config.rfind('}')) + ", \"quantization_config\": " + quantization_config +
         "}";
}

bool IsUsuallyQuantized(const std::string& name, const Shape& shape) {
  for (const char* part : {"conv1d.", "conv.conv.", ".gate.", "_gate.", ".router.", ".in_proj_a.",
                           ".in_proj_b.", ".in_proj_ba.", ".a_proj.", ".b_proj.", "A_log"}) {
    if (absl::StrContains(name, part)) return false;
  }
  return shape.size() >= 2 && absl::StrContains(name, ".layers.");
}

void AddQuantized(const std::string& name, const Shape& shape, const Quantization& quantization,
                  float bound, std::mt19937& random,
                  std::map<std::string, RandomCheckpoint::Tensor>& tensors) {
  const QuantizationScheme& scheme = quantization.schemes.front();
  const bool fp8 = scheme.encoding == Encoding::kFp8;
  const auto divided = [&](int64_t rows, int64_t columns) {
    Shape tiles = shape;
    tiles.end()[-2] = CeilDiv(tiles.end()[-2], rows);
    tiles.back() = CeilDiv(tiles.back(), columns);
    return tiles;
  };
  // Nibbles from 1 to 15, whose mean is the usual zero point.
  const auto nibbles = [&](std::byte* word) {
    for (int i = 0; i < 4; ++i) {
      word[i] = static_cast<std::byte>(random() % 15 * 16 + random() % 15 + 0x11);
    }
  };
  if (fp8) {
    // From 32 to 240 in size, with a root mean square of about 120.
    tensors[name] = Repeating(ElementType::Fp8(), shape, 16411, [&](std::byte* code) {
      const uint32_t bits = random();
      *code = static_cast<std::byte>((bits & 0x80) + 0x60 + (bits >> 8) % 24);
    });
  } else {
    tensors[name + "_packed"] = Repeating(ElementType::Int32(), divided(1, 8), 4099, nibbles);
    const auto sizes = std::as_bytes(std::span(shape));
    tensors[name + "_shape"] = {
        ElementType::Int64(), {std::ssize(shape)}, {sizes.begin(), sizes.end()}};
  }
  if (scheme.has_zero_points) {
    tensors[name + "_zero_point"] =
        Repeating(ElementType::Int32(), divided(8, scheme.tile_columns), 251, nibbles);
  }
  const DType dtype = fp8 ? DType::kFp32 : quantization.dtype;
  std::uniform_real_distribution<float> spread(0.7F, 1.3F);
  tensors[name + (fp8 && scheme.tile_rows == scheme.tile_columns ? "_scale_inv" : "_scale")] =
      Repeating(dtype, divided(scheme.tile_rows, scheme.tile_columns), 251, [&](std::byte* scale) {
        StoreElement(dtype, spread(random) * bound / (fp8 ? 208.0F : 7.5F), scale, 0);
      });
}

}  // namespace rondo::test
