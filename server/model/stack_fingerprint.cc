#include "server/model/stack_fingerprint.h"

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"

namespace rondo {
namespace {

// Adds settings under one prefix.
class SettingsAdder {
 public:
  SettingsAdder(Fingerprint& fingerprint, std::string prefix, float plain_epsilon)
      : fingerprint_(fingerprint), prefix_(std::move(prefix)), plain_epsilon_(plain_epsilon) {}

  void Add(std::string_view name, float value, float plain) const {
    if (value != plain) fingerprint_.AddSetting(absl::StrCat(prefix_, name), value);
  }

  void Add(std::string_view name, const Norm& norm) const {
    if (!norm.weight.empty()) Add(name, norm.epsilon, plain_epsilon_);
  }

  // Nothing to add. All mixers have the settings of the first, which AddSettingsOf adds once, and
  // a convolution has none beyond the shapes of its tensors.
  void operator()(const Mixer& /*block*/) const {}
  void operator()(const GatedConvolution& /*block*/) const {}

  void operator()(const DualMemory& block) const {
    Add("memory_norm", block.norm);
    (*this)(block.attention);
  }

  void operator()(const TimeMix& block) const {
    Add("heads", block.op.spec.value_heads, 0);
    Add("head_norm", block.head_norm);
  }

  void operator()(const Mlp& block) const { Add("gate_scale", block.gate.scale, 1); }

  void operator()(const ExpertMixture& block) const {
    const Routing& routing = block.routing;
    Add("experts", routing.experts, 0);
    Add("chosen_experts", routing.chosen, 0);
    Add("sigmoid_router", routing.scoring == Scoring::kSigmoid, 0);
    Add("router_normalizes", routing.normalizes, 1);
    Add("router_epsilon", routing.epsilon, 0);
    Add("router_scale", routing.scale, 1);
    Add("expert_groups", routing.groups, 1);
    Add("chosen_expert_groups", routing.chosen_groups, 1);
  }

  void operator()(const LatentAttention& block) const {
    Add("query_heads", block.spec.query_heads, 0);
    Add("head_dim", block.spec.head_dim, 0);
    Add("latent_dim", block.spec.latent_dim, 0);
    Add("key_dim", block.key_dim, 0);
    Add("softmax_scale", block.spec.scale, 0);
    Add("query_norm", block.query_norm.epsilon, 0);
    Add("latent_norm", block.latent_norm.epsilon, 0);
  }

  void operator()(const SelfAttention& block) const {
    const Attention& attention = block.attention;
    Add("query_heads", attention.spec.query_heads, 0);
    Add("key_heads", attention.spec.key_heads, 0);
    Add("head_dim", attention.spec.head_dim, 0);
    Add("softmax_scale", attention.spec.scale, 0);
    Add("window", attention.spec.window, 0);
    Add("gate_rows", block.gate.projection.rows(), 0);
    Add("query_scale", block.query.scale, 1);
    Add("key_scale", block.key.scale, 1);
    Add("value_scale", block.value.scale, 1);
    Add("head_norm", attention.epsilon, 0);
    Add("query_norm", block.query_norm.epsilon, 0);
    Add("key_norm", block.key_norm.epsilon, 0);
    Add("rotary_scale", attention.rotary.scale, 1);
    fingerprint_.AddTensor(prefix_ + "frequencies", DType::kFp32,
                           std::as_bytes(std::span(attention.rotary.frequencies)));
  }

 private:
  Fingerprint& fingerprint_;
  const std::string prefix_;
  const float plain_epsilon_;
};

}  // namespace

void AddSettingsOf(const Mixer& mixer, Fingerprint& fingerprint) {
  const Modulate& modulate = mixer.modulate;
  fingerprint.AddSpec(mixer.op.spec);
  fingerprint.AddSetting("norm_epsilon", modulate.epsilon);
  fingerprint.AddSetting("norm_group", static_cast<float>(modulate.group));
  if (mixer.gate_activation) fingerprint.AddSetting("clamp_min", mixer.gate_activation->least);

  const Family family = mixer.op.spec.family;
  const SettingsAdder adder(fingerprint, "", modulate.epsilon);
  adder.Add("norm_before_gate", modulate.norm == GateNorm::kBeforeGate, family != Family::kSsd);
  adder.Add("sigmoid_gate", modulate.activation == Activation::kSigmoid, family == Family::kKda);
  adder.Add("query_scale", mixer.query.scale, 1);
  adder.Add("key_scale", mixer.key.scale, 1);
  adder.Add("key_norm", mixer.key.norm.epsilon, 0);
  adder.Add("value_scale", mixer.value.scale, 1);
  adder.Add("gate_scale", mixer.gate.scale, 1);
  adder.Add("output_gate_scale", mixer.output_gate.scale, 1);
  for (const auto& [name, value] : mixer.fingerprint_overrides) {
    value ? fingerprint.AddSetting(name, *value) : fingerprint.RemoveSetting(name);
  }
}

void AddSettingsOf(const ResidualStack& stack, Fingerprint& fingerprint) {
  const Mixer* mixer = stack.Find<Mixer>();
  if (mixer != nullptr) AddSettingsOf(*mixer, fingerprint);
  const float epsilon = mixer != nullptr ? mixer->modulate.epsilon : 0;

  for (size_t i = 0; i < stack.steps.size(); ++i) {
    const ResidualStep& step = stack.steps[i];
    for (size_t j = 0; j < step.branches.size(); ++j) {
      const Branch& branch = step.branches[j];
      const SettingsAdder adder(fingerprint, absl::StrCat("steps.", i, ".", j, "."), epsilon);
      adder.Add("norm", step.norm);
      std::visit(adder, branch.block);
      adder.Add("output_norm", branch.output_norm.epsilon, 0);
      adder.Add("scale", branch.scale, 1);
    }
  }
  const SettingsAdder adder(fingerprint, "", epsilon);
  adder.Add("embedding_norm", stack.embedding_norm);
  adder.Add("final_norm", stack.final_norm);
  adder.Add("embedding_scale", stack.vocabulary.embedding_scale, 1);
  adder.Add("logit_scale", stack.vocabulary.logit_scale, 1);
}

}  // namespace rondo
