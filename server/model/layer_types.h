// Which kind of block each layer of a model has. Errors go to the config's status.
#pragma once

#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "server/model/settings.h"

namespace rondo {

inline constexpr int kMaxLayers = 1024;

enum class LayerType { kRecurrent, kAttention, kWindow, kConvolution, kMlp, kExperts };

int NumLayers(const Settings& config);

// A list of types, under their present names or their older ones.
std::vector<LayerType> ListLayerTypes(const Settings& config, std::string_view key,
                                      std::initializer_list<LayerType> allowed);

// Exactly NumLayers types: those of `layer_types`, or if there is no such list, by_default(layer).
std::vector<LayerType> LayerTypes(const Settings& config, std::initializer_list<LayerType> allowed,
                                  const std::function<LayerType(int)>& by_default);

// Whether a list of indices includes `layer`.
bool ListsLayer(const Settings& config, std::string_view key, int layer);

}  // namespace rondo
