// A language model as a list of residual steps, each made of a few kinds of block, in a form that
// fits every architecture. The files in architectures/ read a checkpoint into this form, and
// network_builder.h turns it into stages.
//
// Scalars are kept apart from the matrices, since folding one into 16-bit weights would round them
// a second time.
#pragma once

#include <array>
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
  // If there is one, this is a layer norm: it first subtracts x's mean, and at last adds this.
  std::vector<float> bias;
};

// A tensor that a block derives from its input, such as its queries or a gate. The members apply in
// order, and one with no rows is skipped.
struct Feature {
  Linear projection;
  float scale = 1;
  Norm norm;  // Of each group of channels that is as long as its weight.
  std::optional<Pointwise::Function> activation;
  Linear expansion;  // The second factor of a projection of low rank.
  Linear filters;    // Of a causal convolution, which silu follows.
};

// output · modulate(recurrence(query, key, value, gate, beta), output_gate). All of a model's
// mixers have the same settings.
struct Mixer {
  Operator op;
  // As in Mamba-1: the query, the key and the gate derive from the convolved value, and not from
  // the block's input.
  bool selects_by_value = false;

  // Unless `selects_by_value`, these three all have filters or none does, and none has an
  // expansion.
  Feature query;
  Feature key;
  Feature value;
  Feature gate;
  Feature beta;
  Feature output_gate;
  Feature rate;
  Feature angles;

  // A multi-input operator has an output for each rank. Each is modulated by the gate times its own
  // scales, and then they are summed with these weights. Both are [rank, channels].
  std::vector<float> gate_scales;
  std::vector<float> output_weights;

  // The builder fills in the columns of these two stages, and repeats modulate.weight to fit them.
  std::optional<LogSigmoid> gate_activation;
  Modulate modulate;

  Linear output;

  // Stored states carry the fingerprints of version 0.1, which misread a few settings. So these
  // settings enter the fingerprint as that version read them, or with no value not at all.
  std::map<std::string, std::optional<float>> fingerprint_overrides;
};

// RWKV-7's mixer: output · Rwkv7Output(recurrence(query, key, value, decay, rate), output_gate).
// Each feature has its own token shift: an interpolation between the input and the token before's.
struct TimeMix {
  enum Input : int { kQuery, kDecay, kKey, kValue, kRate, kOutputGate, kNumInputs };

  Operator op;
  std::array<std::vector<float>, kNumInputs> shifts;
  std::array<Feature, kNumInputs> features;
  // Moves the value toward the first layer's, and so has no rows there. It has the value's shift.
  Feature value_gate;
  Norm head_norm;
  std::vector<float> bonus;  // r_k.
  Linear output;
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

// Echo-DSRN's block: two memories, each a `diagonal` recurrence, and attention. It reads the
// residual and adds its first two terms straight to it, so it is the only branch of its step, with
// no scale and no output norm.
//
//   fast   = recurrence(fast_gate, fast_value)
//   slow   = recurrence(MemoryInputs(slow_gate · fast, slow_value · fast,
//                                    the token before's prediction · fast))
//   result = read · slow + output · up(norm(fast)) + attention
struct DualMemory {
  Feature fast_gate;
  Feature fast_value;
  Feature prediction;  // Without a bias, so that the first token's is 0.
  std::vector<float> sensitivities;
  Feature slow_gate;
  Feature slow_value;
  Linear read;
  Norm norm;
  Feature up;
  Linear output;
  SelfAttention attention;
};

// output · attention(query, key, value), with no rotation. A token has one small latent, from which
// `expansion` gives each head's key and value. Every key ends with channels that all heads share.
struct LatentAttention {
  AttentionSpec spec;  // Of the attention to the latents themselves: see latent_heads.h.
  int key_dim = 0;     // Without the shared channels.
  int value_dim = 0;

  Feature query;  // With neither an expansion nor filters, as is `latent`.
  // These two are only for queries of low rank.
  Norm query_norm;
  Linear query_expansion;

  Feature latent;    // Gives the latent, and then the shared channels.
  Norm latent_norm;  // Does not cover the shared channels.
  Linear expansion;  // For each head in turn, its key's rows and then its value's.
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
  std::vector<float> shift;  // RWKV's token shift, or empty: see TimeMix.
};

// output · experts(input · x) + sigmoid(shared_gate · x) * shared(x). The router reads x itself. A
// part with no rows is left out.
struct ExpertMixture {
  Routing routing;
  Linear router;
  std::vector<float> bias;  // Or empty.
  std::vector<Expert> experts;

  // Into and out of the space of latent experts.
  Linear input;
  Linear output;

  std::optional<Mlp> shared;
  Linear shared_gate;
};

using Block = std::variant<Mixer, TimeMix, DualMemory, SelfAttention, LatentAttention,
                           GatedConvolution, Mlp, ExpertMixture>;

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

// hidden = final_norm(steps(join · pair_norm([embedding; an earlier output]))). See kernels/mtp.h.
struct MtpBlocks {
  Norm pair_norm;  // Normalises each half on its own.
  Linear join;
  std::vector<ResidualStep> steps;  // The first has only a SelfAttention, and no other has a state.
  Norm final_norm;
};

// logits = head · final_norm(steps(embedding_norm(embedding))).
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

  Norm embedding_norm;
  std::vector<ResidualStep> steps;
  Norm final_norm;
  Vocabulary vocabulary;
  std::optional<MtpBlocks> mtp;
};

}  // namespace rondo
