#include "server/model/architectures/architectures.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace rondo {

const Architecture* FindArchitecture(const Settings& config) {
  static constexpr std::pair<std::string_view, const Architecture*> kByType[] = {
      {"echo", &kEcho},
      {"falcon_h1", &kFalconH1},
      {"falcon_mamba", &kFalconMamba},
      {"gated_deltanet", &kFlaGatedDeltaNet},
      {"gla", &kFlaGla},
      {"granitemoehybrid", &kGranite},
      {"kimi_linear", &kKimiLinear},
      {"lfm2", &kLfm2},
      {"lfm2_moe", &kLfm2Moe},
      {"llama", &kLlama},
      {"mamba", &kMamba},
      {"mamba2", &kMamba2},
      {"mamba3", &kMamba3},
      {"nemotron_h", &kNemotronH},
      {"olmo_hybrid", &kOlmoHybrid},
      {"qwen3", &kQwen3},
      {"qwen3_5", &kQwen35},
      {"qwen3_5_text", &kQwen35},
      {"qwen3_5_moe", &kQwen35Moe},
      {"qwen3_5_moe_text", &kQwen35Moe},
      {"qwen3_next", &kQwen3Next},
      {"rwkv7", &kRwkv7},
  };
  const std::string type = config.Text("model_type");
  std::vector<std::string_view> known;
  for (const auto& [name, architecture] : kByType) {
    if (name == type) return architecture;
    known.push_back(name);
  }
  config.Refuse("model_type", absl::StrCat("is '", type, "', which is not supported. These are: ",
                                           absl::StrJoin(known, ", ")));
  return nullptr;
}

}  // namespace rondo
