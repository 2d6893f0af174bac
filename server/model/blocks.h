// A language model as a list of residual steps, each made of a few kinds of block, in a form that
// fits every architecture. The files in architectures/ read a checkpoint into this form, and
// network_builder.h turns it into stages.
//
// Scalars are kept apart from the matrices, since folding one into 16-bit weights would round them
// a second time.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/attention.h"
#include "kernels/network.h"
#include "kernels/operator.h"
#include "server/model/linear.h"

namespace rondo {

// weight * x / sqrt(mean(x²) + epsilon). With no weight there is no norm.
struct Norm {
  std::vector<float> weight;
  float epsilon = 0;
};

// Something that a block derives from its input, by these parts in turn. A part with no rows is
// left out.
struct Feature {
  Linear projection;
  float scale = 1;
  Linear expansion;  // The second factor of a projection of low rank.
  Linear filters;    // Of a causal convolution, which silu follows.
};

// output · modulate(recurrence(query, key, value, gate, beta), output_gate). All those of a model
// have the same settings.
struct Mixer {
  Operator op;
  // These three have filters, or none of them does. They have no expansion.
  Feature query;
  Feature key;
  Feature value;
  Feature gate;
  Feature beta;
  Feature output_gate;

  // These two stages lack only their columns.
  std::optional<LogSigmoid> gate_activation;
  Modulate modulate;

  Linear output;

  // Stored states carry the fingerprints of version 0.1, which misread a few settings. So these
  // settings enter the fingerprint as that version read them, or with no value not at all.
  std::map<std::string, std::optional<float>> fingerprint_overrides;
};

// output · attention(query, key, value, gate). The features have no expansion and no filters.
struct SelfAttention {
  Attention attention;
  Feature query;
  Feature key;
  Feature value;
  Feature gate;
  // Over all heads at once. A norm of each head is part of `attention`.
  Norm query_norm;
  Norm key_norm;
  Linear output;
};

// output · (output_gate * convolve(input_gate * value)), with no activation anywhere.
struct GatedConvolution {
  Feature input_gate;
  Feature output_gate;
  Feature value;
  Linear filters;
  Linear output;
};

// output · (silu(gate) * up), or with no gate, output · relu(up)².
struct Mlp {
  Feature gate;
  Feature up;
  Linear output;
};

using Block = std::variant<Mixer, SelfAttention, GatedConvolution, Mlp>;

// scale * output_norm(block(x)).
struct Branch {
  Block block;
  float scale = 1;
  Norm output_norm;
};

// h += the sum of branch(norm(h)) over the branches.
struct ResidualStep {
  int layer = 0;  // Names its states.
  Norm norm;
  std::vector<Branch> branches;
};

// logits = head · final_norm(steps(embedding)).
struct ResidualStack {
  void Add(int layer, Norm norm, Branch branch) {
    steps.push_back({layer, std::move(norm), {std::move(branch)}});
  }

  // The first block of a kind, or null.
  template <typename Kind>
  const Kind* Find() const {
    for (const ResidualStep& step : steps) {
      for (const Branch& branch : step.branches) {
        if (const auto* block = std::get_if<Kind>(&branch.block)) return block;
      }
    }
    return nullptr;
  }

  std::vector<ResidualStep> steps;
  Norm final_norm;
  Vocabulary vocabulary;
};

}  // namespace rondo
