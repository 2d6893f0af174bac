// The parts of a recurrent block, in a form that fits every architecture.
#pragma once

#include <optional>

#include "kernels/network.h"
#include "kernels/operator.h"
#include "server/model/linear.h"

namespace rondo {

// Something that a mixer derives from a token's hidden state. A step with no rows is left out.
struct Feature {
  Linear projection;
  Linear expansion;  // The second factor of a projection of low rank.
  Linear filters;    // Of a causal convolution, which silu follows.
};

// output · modulate(recurrence(query, key, value, gate, beta), output_gate).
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
};

// down · (silu(gate · x) * (up · x)).
struct Mlp {
  Linear gate;
  Linear up;
  Linear down;
};

}  // namespace rondo
