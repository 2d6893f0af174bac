// What each supported architecture calls its settings and its tensors.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "server/model/checkpoint.h"
#include "server/model/mixer.h"
#include "server/model/settings.h"

namespace rondo {

// Far beyond any real model, and low enough that the width of a row fits an int.
inline constexpr int kMaxWidth = 1 << 20;

// The settings and the tensors of one part of a layer.
struct Module {
  Checkpoint& checkpoint;
  const Settings& config;
  std::string prefix;  // Of the tensors' names.
  int hidden_size;
};

// How the layers of a language model go together.
enum class Stack {
  kUnsupported,  // Some have softmax attention.
  kMamba,        // A norm and the mixer.
  kFla,          // A norm and the mixer, then a norm and an MLP.
};

// What these functions return means nothing unless the checkpoint's status is still good.
struct Architecture {
  std::string_view model_type;
  std::string_view mixer_name;
  std::string_view witness;  // A tensor of the mixer that no other kind of layer has.
  Mixer (*read_mixer)(const Module&);
  Stack stack = Stack::kUnsupported;
};

std::span<const Architecture> Architectures();

Mlp ReadFlaMlp(const Module& module);

}  // namespace rondo
