// Reads a mixture of experts, and decides how its shared expert runs. As in module.h, errors go to
// the checkpoint's status.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/routing.h"
#include "server/model/blocks.h"
#include "server/model/module.h"

namespace rondo {

// Reads top-k routing with a softmax over the chosen experts. `experts_key` names the setting for
// the number of experts, and `chosen_key` the one for experts per token.
Routing ReadSoftmaxRouting(const Settings& config, std::string_view experts_key,
                           int default_experts, std::string_view chosen_key, int default_chosen);

struct SigmoidKeys {
  std::string_view normalizes = "norm_topk_prob";
  std::string_view groups = "n_group";
  float default_scale = 1;
  float epsilon = 1e-20F;
};

// Switches `routing` to sigmoid scores, and reads `routed_scaling_factor` and `topk_group`.
Routing WithSigmoids(Routing routing, const Settings& config, const SigmoidKeys& keys);

struct ExpertShape {
  int count;
  int width;    // Of an expert's hidden values.
  int columns;  // Of its input and its output.
  bool gated = true;
};

// What one expert calls its projections.
struct ExpertNames {
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
};

// The module's "experts", in either layout: a module for each, or two tensors for all, as
// transformers has them in memory.
std::vector<Expert> ReadExperts(const Module& module, const ExpertShape& shape,
                                const ExpertNames& names = {});

// Reads all the experts from two tensors whose first dimension is the expert.
std::vector<Expert> ReadStackedExperts(const Module& module, const ExpertShape& shape,
                                       const std::string& up, const std::string& down);

// Rewrites a mixture as a sum of blocks that have no `shared`. A shared expert with the shape and
// format of the routed ones joins them, which spares a GPU several launches. Any other becomes a
// block of its own.
std::vector<Block> PlaceSharedExpert(ExpertMixture mixture);

}  // namespace rondo
