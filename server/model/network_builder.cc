#include "server/model/network_builder.h"

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/model/latent_heads.h"
#include "server/model/mixture.h"
#include "server/model/recurrent_blocks.h"
#include "server/model/stage_builder.h"

namespace rondo {
namespace {

// The blocks without a recurrence, as in recurrent_blocks.h.

void AddBlock(StageBuilder& builder, const std::string& prefix, const SelfAttention& block) {
  const std::vector<Columns> columns = builder.AddFeatures(
      builder.input(), std::array{&block.query, &block.key, &block.value, &block.gate});
  builder.AddAttention(prefix, block, columns);
}

void AddBlock(StageBuilder& builder, const std::string& prefix, const LatentAttention& block) {
  const AttentionSpec& spec = block.spec;
  const std::vector<Columns> columns =
      builder.AddFeatures(builder.input(), std::array{&block.query, &block.latent});
  Columns query = columns[0];
  if (block.query_expansion.rows() > 0) {
    builder.AddNormInPlace(block.query_norm, columns[0], query.count);
    query = builder.Take(block.query_expansion.rows());
    builder.AddProjection(columns[0], block.query_expansion, query);
  }
  const int latent = columns[1].first;
  builder.AddNormInPlace(block.latent_norm, {latent, spec.latent_dim}, spec.latent_dim);

  const Columns absorbed = builder.Take(spec.query_heads * spec.head_dim);
  const Columns attended = builder.Take(spec.query_heads * spec.latent_dim);
  const Columns values = builder.Take(spec.query_heads * block.value_dim);
  builder.Add(AbsorbKeys(block, query, absorbed));
  builder.Add(Attend{.name = prefix + "attention",
                     .attention = {.spec = spec},
                     .query = absorbed.first,
                     .key = latent,
                     .value = latent,
                     .out = attended});
  builder.Add(ExpandValues(block, attended, values));
  builder.AddProjection(values, block.output, builder.output());
}

void AddBlock(StageBuilder& builder, const std::string& prefix, const GatedConvolution& block) {
  const auto multiply = [&](Columns values, Columns gate) {
    builder.Add(
        Modulate{.in = values, .gate = gate, .out = values, .activation = Activation::kIdentity});
  };
  const std::vector<Columns> columns = builder.AddFeatures(
      builder.input(), std::array{&block.input_gate, &block.output_gate, &block.value});
  multiply(columns[2], columns[0]);
  const Columns convolved = builder.AddConvolution(prefix + "conv", block.filters, columns[2].first,
                                                   Activation::kIdentity);
  multiply(convolved, columns[1]);
  builder.AddProjection(convolved, block.output, builder.output());
}

void AddBlock(StageBuilder& builder, const std::string& prefix, const Mlp& mlp) {
  const Columns in = mlp.shift.empty()
                         ? builder.input()
                         : builder.AddTokenShifts(prefix + "mlp_shift", {&mlp.shift, 1})[0];
  const std::vector<Columns> columns = builder.AddFeatures(in, std::array{&mlp.gate, &mlp.up});
  const bool gated = columns[0].count > 0;
  const Columns up = columns[1];
  builder.Add(Modulate{.in = up,
                       .gate = gated ? columns[0] : up,
                       .out = up,
                       .activation = gated ? Activation::kSilu : Activation::kRelu});
  builder.AddProjection(up, mlp.output, builder.output());
}

// Requires a mixture with no `shared`: see PlaceSharedExpert.
void AddBlock(StageBuilder& builder, const std::string& /*prefix*/, const ExpertMixture& mixture) {
  const int latent = mixture.input.rows();
  const Columns in = latent > 0 ? builder.Take(latent) : builder.input();
  const Columns out = latent > 0 ? builder.Take(latent) : builder.output();
  if (latent > 0) builder.AddProjection(builder.input(), mixture.input, in);
  builder.Add(Experts{.router_in = builder.input(),
                      .in = in,
                      .out = out,
                      .routing = mixture.routing,
                      .router = mixture.router.weight,
                      .bias = mixture.bias,
                      .experts = mixture.experts});
  if (latent > 0) builder.AddProjection(out, mixture.output, builder.output());
}

// Joins blocks to the residual.
class StackBuilder {
 public:
  explicit StackBuilder(StageBuilder& builder) : builder_(builder) {}

  // Replaces the residual, which is still an embedding, by its norm: copies it to the output,
  // subtracts the copy, and adds the copy's norm. An embedding is exact in the network's dtype, so
  // the subtraction leaves zeros.
  void AddEmbeddingNorm(const Norm& norm) {
    if (norm.weight.empty()) return;
    AddNormalize({}, builder_.output());
    output_scale_ = -1;
    AddNormalize({}, builder_.input());
    builder_.AddNormInPlace(norm, builder_.output(), builder_.output().count);
    output_scale_ = 1;
  }

  void AddStep(const ResidualStep& step) {
    const std::string prefix = absl::StrCat("layers.", step.layer, ".");
    AddNormalize(step.norm, builder_.input());
    for (const Branch& branch : step.branches) {
      if (const auto* mixture = std::get_if<ExpertMixture>(&branch.block)) {
        for (Block& part : PlaceSharedExpert(*mixture)) {
          AddBranch(prefix, {std::move(part), branch.scale});
        }
      } else {
        AddBranch(prefix, branch);
      }
    }
  }

  // Adds the last branch's output to the residual, and writes the norm of that to `out`.
  void AddNormalize(const Norm& norm, Columns out) {
    const bool is_layer_norm = !norm.bias.empty();
    Normalize stage = {.out = out, .epsilon = norm.epsilon};
    if (!is_layer_norm) stage.weight = norm.weight;
    if (const std::optional<float> scale = std::exchange(output_scale_, std::nullopt)) {
      stage.addend = builder_.output();
      stage.addend_scale = *scale;
    }
    builder_.Add(std::move(stage));
    if (is_layer_norm) builder_.AddNormInPlace(norm, out, out.count);
  }

 private:
  void AddBranch(const std::string& prefix, const Branch& branch) {
    const Columns output = builder_.output();
    // Adds the step's previous branch to the residual. It writes to the output's columns, since
    // this branch still needs the input.
    if (output_scale_) AddNormalize({}, output);
    builder_.StartBlock();
    std::visit([&](const auto& block) { AddBlock(builder_, prefix, block); }, branch.block);
    builder_.AddNormInPlace(branch.output_norm, output, output.count);
    output_scale_ = branch.scale;
  }

  StageBuilder& builder_;
  std::optional<float> output_scale_;  // Set until the output is added to the residual.
};

}  // namespace

void BuildLayer(const Mixer& mixer, Network& network) {
  StageBuilder builder(network, mixer.output.rows());
  AddBlock(builder, "", mixer);
  network.input = builder.input();
  network.output = builder.output();
}

void BuildLanguageModel(const ResidualStack& stack, Network& network) {
  StageBuilder builder(network, static_cast<int>(stack.vocabulary.embedding.columns));
  StackBuilder steps(builder);
  steps.AddEmbeddingNorm(stack.embedding_norm);
  for (const ResidualStep& step : stack.steps) steps.AddStep(step);
  steps.AddNormalize(stack.final_norm, builder.input());
  network.input = network.output = builder.input();
  network.vocabulary = stack.vocabulary;
}

}  // namespace rondo
