// What each supported architecture calls its settings and its tensors.
#pragma once

#include <span>
#include <string_view>

#include "server/model/mixer.h"
#include "server/model/module.h"

namespace rondo {

// How the layers of a language model go together.
enum class Stack {
  kUnsupported,  // Some have softmax attention.
  kMamba,        // A norm and the mixer.
  kFla,          // A norm and the mixer, then a norm and an MLP.
};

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
