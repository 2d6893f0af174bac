// What each supported architecture calls its settings and its tensors, and how it joins its blocks.
// Each has a file in this folder. As in module.h, errors go to the checkpoint's status.
#pragma once

#include <string_view>

#include "server/model/blocks.h"
#include "server/model/module.h"
#include "server/model/settings.h"

namespace rondo {

struct Architecture {
  // Takes the module that holds "layers".
  ResidualStack (*read_model)(const Module&) = nullptr;
  std::string_view root = "model.";  // That module's usual prefix.
  // The context limit of a config that has neither `positions_key` nor `max_position_embeddings`.
  int default_positions = 2048;
  std::string_view positions_key = "max_position_embeddings";

  // Reads a layer's recurrent mixer. Null if there is none.
  Mixer (*read_mixer)(const Module&) = nullptr;
  std::string_view mixer_name;
  std::string_view mixer_tensor = "A_log";  // Tells a mixer from another block of that name.
};

// By the config's `model_type`. Null, with an error in the config's status, if it is unknown.
const Architecture* FindArchitecture(const Settings& config);

extern const Architecture kEcho;
extern const Architecture kFalconH1;
extern const Architecture kFalconMamba;
extern const Architecture kFlaGatedDeltaNet;
extern const Architecture kFlaGla;
extern const Architecture kGranite;
extern const Architecture kKimiLinear;
extern const Architecture kLfm2;
extern const Architecture kLfm2Moe;
extern const Architecture kLlama;
extern const Architecture kMamba;
extern const Architecture kMamba2;
extern const Architecture kMamba3;
extern const Architecture kNemotronH;
extern const Architecture kOlmoHybrid;
extern const Architecture kQwen3;
extern const Architecture kQwen35;
extern const Architecture kQwen35Moe;
extern const Architecture kQwen3Next;
extern const Architecture kRwkv7;

}  // namespace rondo
