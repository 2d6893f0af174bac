// How a mixture of experts chooses the experts of a token from its fp32 logits, and weighs them:
//
//   scores  = softmax(logits) or sigmoid(logits)
//   chosen  = the experts with the largest scores + bias. A tie goes to the lower index
//   weights = scale * their scores, without the bias, perhaps first divided by their sum + epsilon
//
// Every token gets all of its experts, however many other tokens choose the same ones.
#pragma once

namespace rondo {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChosenExperts = 31;  // So that, with a shared one, they fit a warp.
inline constexpr int kMaxExpertGroups = 32;

enum class Scoring { kSoftmax, kSigmoid };

// An expert after the routed ones, which every token takes.
enum class SharedExpert {
  kNone,
  kPlain,  // With a weight of 1.
  kGated,  // With the sigmoid of one more logit as its weight.
};

struct Routing {
  constexpr int all_experts() const { return experts + (shared != SharedExpert::kNone ? 1 : 0); }
  constexpr int all_chosen() const { return chosen + (shared != SharedExpert::kNone ? 1 : 0); }
  constexpr int logits() const { return experts + (shared == SharedExpert::kGated ? 1 : 0); }

  int experts = 0;  // Neither this nor `chosen` counts the shared one.
  int chosen = 0;
  Scoring scoring = Scoring::kSoftmax;
  bool normalizes = true;
  float epsilon = 0;
  float scale = 1;

  // Experts lie in equal groups. They compete only if theirs is among the `chosen_groups` whose two
  // best biased scores have the largest sums. More than one group requires kSigmoid.
  int groups = 1;
  int chosen_groups = 1;

  SharedExpert shared = SharedExpert::kNone;
};

// One of a token's experts.
struct ExpertChoice {
  int expert;
  float weight;
};

}  // namespace rondo
