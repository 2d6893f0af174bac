#include "server/model/quantization.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace rondo {
namespace {

using Schemes = std::vector<QuantizationScheme>;

constexpr int kMaxTileSize = 1 << 20;

// The first choice is the default.
std::string OneOf(const Settings& settings, std::string_view key,
                  std::initializer_list<std::string_view> choices) {
  std::string text = settings.Text(key, std::string(*choices.begin()));
  if (std::ranges::find(choices, text) == choices.end()) {
    settings.Refuse(key, absl::StrCat("is '", text, "', which is not supported. These are: ",
                                      absl::StrJoin(choices, ", ")));
  }
  return text;
}

int64_t TileColumns(const Settings& settings, std::string_view key, float columns) {
  if (columns >= 1 && columns <= kMaxTileSize && std::fmod(columns, kScaleColumnAlignment) == 0) {
    return static_cast<int64_t>(columns);
  }
  settings.Refuse(
      key, absl::StrCat("gives each scale ", columns,
                        " columns, which is not a positive multiple of ", kScaleColumnAlignment));
  return kScaleColumnAlignment;
}

QuantizationScheme BlockScheme(const Settings& settings, std::string_view key) {
  const std::vector<float> sizes = settings.Numbers(key);
  if (sizes.size() == 2 && sizes[0] >= 1 && sizes[0] <= kMaxTileSize &&
      std::fmod(sizes[0], 1) == 0) {
    return {.tile_rows = static_cast<int64_t>(sizes[0]),
            .tile_columns = TileColumns(settings, key, sizes[1])};
  }
  settings.Refuse(key, "must be two positive integers");
  return {};
}

// The format of Qwen's and DeepSeek's own releases.
Schemes ReadFp8Schemes(const Settings& settings) {
  OneOf(settings, "fmt", {"e4m3"});
  constexpr std::string_view kKey = "weight_block_size";
  return {settings.Has(kKey) ? BlockScheme(settings, kKey) : QuantizationScheme{}};
}

QuantizationScheme ReadCompressedScheme(const Settings& weights) {
  const std::string type = OneOf(weights, "type", {"int", "float"});
  const int bits = weights.Size("num_bits", 64, 8);
  if (bits != (type == "int" ? 4 : 8)) {
    weights.Refuse("num_bits", absl::StrCat("asks for weights of type ", type, bits,
                                            ", and only float8 and int4 are supported"));
  }
  // These two orders assign each column its group in a tensor of their own, weight_g_idx.
  if (weights.IsText("actorder", "group") || weights.IsText("actorder", "dynamic")) {
    weights.Refuse("actorder", "reorders the columns of groups, which is not supported");
  }

  // Without a strategy, the library goes by the size of a group.
  const float group = weights.Number("group_size", 0);
  const std::string_view usual = group == 0 ? "tensor" : group < 0 ? "channel" : "group";
  const std::string strategy =
      weights.Has("strategy") ? OneOf(weights, "strategy", {"tensor", "channel", "group", "block"})
                              : std::string(usual);
  QuantizationScheme scheme;
  if (strategy == "block") scheme = BlockScheme(weights, "block_structure");
  if (strategy == "channel" || strategy == "group") scheme.tile_rows = 1;
  if (strategy == "group") scheme.tile_columns = TileColumns(weights, "group_size", group);
  scheme.encoding = type == "int" ? Encoding::kInt4 : Encoding::kFp8;
  scheme.has_zero_points = !weights.Flag("symmetric", true);
  if (scheme.has_zero_points && (type != "int" || scheme.tile_rows != 1)) {
    weights.Refuse("symmetric", "may be false only for integers, by channel or by group");
  }
  return scheme;
}

void RequireCompressedFormat(const Settings& settings) {
  OneOf(settings, "format",
        {"float-quantized", "pack-quantized", "naive-quantized", "mixed-precision"});
}

Schemes ReadCompressedSchemes(const Settings& settings) {
  RequireCompressedFormat(settings);
  if (settings.Has("sparsity_config")) {
    OneOf(settings.Section("sparsity_config"), "format", {"dense"});
  }
  if (settings.Has("transform_config") && !settings.Section("transform_config").empty()) {
    settings.Refuse("transform_config", "asks for transforms, which are not supported");
  }
  Schemes schemes;
  for (const Settings& group : settings.SectionsByName("config_groups")) {
    RequireCompressedFormat(group);
    if (group.Has("weights")) schemes.push_back(ReadCompressedScheme(group.Section("weights")));
  }
  if (schemes.empty()) settings.Refuse("config_groups", "has no group with 'weights'");
  return schemes;
}

}  // namespace

Schemes ReadModelOptSchemes(const Settings& settings) {
  const Settings section = settings.Section("quantization");
  constexpr std::string_view kKey = "quant_algo";
  if (!section.Has(kKey)) section.Refuse(kKey, "is missing");
  const std::vector<Settings> layers = section.IsText(kKey, "MIXED_PRECISION")
                                           ? section.SectionsByName("quantized_layers")
                                           : std::vector{section};
  for (const Settings& layer : layers) {
    OneOf(layer, kKey, {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"});
  }
  // By tensor, by row or by block. The shape of a tensor's scales tells which it has.
  return {{}, {.tile_rows = 1}, {.tile_rows = 128, .tile_columns = 128}};
}

Quantization ReadQuantization(const Settings& config) {
  Quantization quantization;
  for (const Settings& section : {config, config.Section("text_config")}) {
    const std::string_view key = section.Either("dtype", "torch_dtype");
    if (section.IsText(key, "bfloat16")) quantization.dtype = DType::kBf16;
    if (section.IsText(key, "float16")) quantization.dtype = DType::kFp16;
    if (section.IsText(key, "float32")) quantization.dtype = DType::kFp32;
    if (!section.Has("quantization_config")) continue;

    const Settings settings = section.Section("quantization_config");
    const std::string method =
        OneOf(settings, "quant_method", {"modelopt", "fp8", "compressed-tensors"});
    // ModelOpt did not always name itself.
    if (!settings.Has("quant_method") && !settings.Has("quant_algo")) {
      settings.Refuse("quant_method", "is missing from 'quantization_config'");
    }
    quantization.schemes = method == "fp8"        ? ReadFp8Schemes(settings)
                           : method == "modelopt" ? ReadModelOptSchemes(settings)
                                                  : ReadCompressedSchemes(settings);
  }
  return quantization;
}

}  // namespace rondo
