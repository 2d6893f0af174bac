#include "server/model/mixture.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace rondo {
namespace {

Expert AsExpert(const Mlp& mlp) {
  Linear up = mlp.gate.projection;
  up.Append(mlp.up.projection);
  return {.up = std::move(up.weight), .down = mlp.output.weight};
}

// A back end keeps a layer's experts quantised only if all of them have the same format.
bool AreAlike(const Matrix& a, const Matrix& b) {
  return a.rows() == b.rows() && a.columns == b.columns &&
         a.blocks.front().encoding == b.blocks.front().encoding;
}

}  // namespace

Routing ReadSoftmaxRouting(const Settings& config, std::string_view experts_key,
                           int default_experts, std::string_view chosen_key, int default_chosen) {
  const Routing routing = {.experts = config.Size(experts_key, kMaxExperts, default_experts),
                           .chosen = config.Size(chosen_key, kMaxChosenExperts, default_chosen)};
  if (routing.chosen > routing.experts) {
    config.Refuse(chosen_key, absl::StrCat("exceeds the ", routing.experts, " experts"));
  }
  return routing;
}

Routing WithSigmoids(Routing routing, const Settings& config, const SigmoidKeys& keys) {
  routing.scoring = Scoring::kSigmoid;
  routing.normalizes = config.Flag(keys.normalizes, true);
  routing.epsilon = keys.epsilon;
  routing.scale = Positive(config, "routed_scaling_factor", keys.default_scale);
  routing.groups = config.Size(keys.groups, kMaxExpertGroups, 1);
  routing.chosen_groups = config.Size("topk_group", routing.groups, 1);
  const int size = routing.experts / routing.groups;
  if (routing.groups > 1 && (size < 2 || routing.experts % routing.groups != 0)) {
    config.Refuse(keys.groups, absl::StrCat("must cut the ", routing.experts,
                                            " experts into equal groups of at least 2"));
  } else if (routing.chosen_groups * size < routing.chosen) {
    config.Refuse("topk_group",
                  absl::StrCat("leaves fewer than the ", routing.chosen, " experts of a token"));
  }
  return routing;
}

std::vector<Expert> ReadExperts(const Module& module, const ExpertShape& shape,
                                const ExpertNames& names) {
  const Module all = module / "experts";
  if (all.Has("down_proj")) {
    return ReadStackedExperts(all, shape, shape.gated ? "gate_up_proj" : "up_proj", "down_proj");
  }
  std::vector<Expert> experts;
  for (int i = 0; i < shape.count && module.checkpoint.status().ok(); ++i) {
    const Module expert = all / absl::StrCat(i);
    experts.push_back(AsExpert(
        {.gate = {shape.gated ? expert.Weights(names.gate, shape.width, shape.columns) : Linear()},
         .up = {expert.Weights(names.up, shape.width, shape.columns)},
         .output = expert.Weights(names.down, shape.columns, shape.width)}));
  }
  return experts;
}

std::vector<Expert> ReadStackedExperts(const Module& module, const ExpertShape& shape,
                                       const std::string& up, const std::string& down) {
  const std::vector<Linear> ups = module.checkpoint.ReadStacked(
      module.prefix + up, shape.count, (shape.gated ? 2 : 1) * shape.width, shape.columns);
  const std::vector<Linear> downs =
      module.checkpoint.ReadStacked(module.prefix + down, shape.count, shape.columns, shape.width);
  std::vector<Expert> experts(std::min(ups.size(), downs.size()));
  for (size_t i = 0; i < experts.size(); ++i) experts[i] = {ups[i].weight, downs[i].weight};
  return experts;
}

std::vector<Block> PlaceSharedExpert(ExpertMixture mixture) {
  const std::optional<Mlp> shared = std::exchange(mixture.shared, std::nullopt);
  const Linear gate = std::exchange(mixture.shared_gate, {});
  if (!shared) return {std::move(mixture)};

  Expert expert = AsExpert(*shared);
  const Expert& routed = mixture.experts.front();
  if (mixture.input.rows() == 0 && shared->output.bias.empty() && AreAlike(expert.up, routed.up) &&
      AreAlike(expert.down, routed.down)) {
    mixture.routing.shared = gate.rows() > 0 ? SharedExpert::kGated : SharedExpert::kPlain;
    mixture.router.Append(gate);
    mixture.experts.push_back(std::move(expert));
    return {std::move(mixture)};
  }
  if (gate.rows() == 0) return {std::move(mixture), *shared};
  // A shared expert with a gate is a mixture of one expert, with the gate as its router.
  const Routing alone = {
      .experts = 1, .chosen = 1, .scoring = Scoring::kSigmoid, .normalizes = false};
  return {std::move(mixture),
          ExpertMixture{.routing = alone, .router = gate, .experts = {std::move(expert)}}};
}

}  // namespace rondo
