#include "server/model/layer_types.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace rondo {

int NumLayers(const Settings& config) { return config.Size("num_hidden_layers", kMaxLayers); }

std::vector<LayerType> ListLayerTypes(const Settings& config, std::string_view key,
                                      std::initializer_list<LayerType> allowed) {
  using Name = std::pair<std::string_view, LayerType>;
  static constexpr Name kNames[] = {
      {"linear_attention", LayerType::kRecurrent},
      {"mamba", LayerType::kRecurrent},
      {"full_attention", LayerType::kAttention},
      {"attention", LayerType::kAttention},
      {"sliding_attention", LayerType::kWindow},
      {"conv", LayerType::kConvolution},
      {"mlp", LayerType::kMlp},
      {"moe", LayerType::kExperts},
  };
  std::vector<LayerType> types;
  for (const std::string& text : config.Texts(key, kMaxLayers)) {
    const Name* name = std::ranges::find(kNames, text, &Name::first);
    if (name == std::end(kNames) || std::ranges::count(allowed, name->second) == 0) {
      config.Refuse(key, absl::StrCat("has '", text, "', which this architecture does not"));
      return {};
    }
    types.push_back(name->second);
  }
  return types;
}

std::vector<LayerType> LayerTypes(const Settings& config, std::initializer_list<LayerType> allowed,
                                  const std::function<LayerType(int)>& by_default) {
  const int layers = NumLayers(config);
  const std::string_view key = config.Either("layer_types", "layers_block_type");
  std::vector<LayerType> types = ListLayerTypes(config, key, allowed);
  if (config.Has(key) && std::ssize(types) != layers) {
    config.Refuse(key, absl::StrCat("must have an entry for each of the ", layers, " layers"));
  }
  types.resize(std::min<size_t>(types.size(), layers));
  while (std::ssize(types) < layers) types.push_back(by_default(static_cast<int>(types.size())));
  return types;
}

bool ListsLayer(const Settings& config, std::string_view key, int layer) {
  return std::ranges::count(config.Numbers(key), static_cast<float>(layer)) > 0;
}

}  // namespace rondo
