#include "kernels/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdint>
#include <map>
#include <numbers>
#include <numeric>

namespace rondo::reference {
namespace {

using Vector = std::vector<double>;
using Token = std::map<Role, Vector>;

Token ReadToken(const OperatorSpec& spec, const std::byte* record) {
  Token token;
  for (const InputTensor& input : InputTensors(spec)) {
    Vector& values = token[input.role];
    values.resize(NumElements(input.shape));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = LoadElement(spec.dtype, record + input.offset, static_cast<int64_t>(i));
    }
  }
  return token;
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double Softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

double Dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// One key head of q or k.
Vector HeadOf(const OperatorSpec& spec, const Vector& heads, int64_t key_head, double scale) {
  const auto first = heads.begin() + key_head * spec.key_dim;
  Vector head(first, first + spec.key_dim);
  if (HasDeltaRule(spec.family)) scale /= std::sqrt(Dot(head, head) + 1e-6);
  for (double& x : head) x *= scale;
  return head;
}

double StepSize(const Operator& op, const Token& token, int64_t index) {
  const double dt = token.at(Role::kGate)[index] + op.parameters.dt_bias[index];
  return std::clamp<double>(Softplus(dt), op.spec.dt_min, op.spec.dt_max);
}

double LogDecay(const Operator& op, const Token& token, int64_t head, int64_t channel) {
  const OperatorSpec& spec = op.spec;
  const int64_t index = HasChannelDecay(spec.family) ? head * spec.key_dim + channel : head;
  const double g = token.at(Role::kGate)[index];
  if (!IsStateSpace(spec.family) && spec.gate == Gate::kLog) return g;
  if (spec.gate == Gate::kSigmoid) return -std::exp(-0.5) * Sigmoid(g);

  const double rate = std::exp(double{op.parameters.a_log[head]});
  if (IsStateSpace(spec.family)) return -rate * StepSize(op, token, head);
  const double biased = g + op.parameters.dt_bias[index];
  if (spec.gate == Gate::kSoftplus) return -rate * Softplus(biased);
  return spec.lower_bound * Sigmoid(rate * biased);
}

double Beta(const Operator& op, const Token& token, int64_t index) {
  if (!HasBeta(op.spec.family))
    return IsStateSpace(op.spec.family) ? StepSize(op, token, index) : 1;
  const double beta = token.at(Role::kBeta)[index];
  return op.spec.beta_as_given ? beta : op.spec.beta_scale * Sigmoid(beta);
}

void StepMatrix(const Operator& op, const Token& token, std::span<double> state, Vector& output) {
  const OperatorSpec& spec = op.spec;
  for (int64_t head = 0; head < spec.value_heads; ++head) {
    const int64_t key_head = head / spec.heads_per_key_head();
    const Vector q = HeadOf(spec, token.at(Role::kQuery), key_head, spec.q_scale);
    const Vector k = HeadOf(spec, token.at(Role::kKey), key_head, 1);
    const double beta = Beta(op, token, head);
    const double skip = IsStateSpace(spec.family) ? op.parameters.d[head] : 0;
    Vector decay(spec.key_dim);
    for (int c = 0; c < spec.key_dim; ++c) decay[c] = std::exp(LogDecay(op, token, head, c));

    for (int64_t row = head * spec.value_dim; row < (head + 1) * spec.value_dim; ++row) {
      const std::span<double> s = state.subspan(row * spec.key_dim, spec.key_dim);
      const double v = token.at(Role::kValue)[row];
      for (int c = 0; c < spec.key_dim; ++c) s[c] *= decay[c];
      const double u = beta * (HasDeltaRule(spec.family) ? v - Dot(s, k) : v);
      for (int c = 0; c < spec.key_dim; ++c) s[c] += u * k[c];
      output.push_back(Dot(s, q) + skip * v);
    }
  }
}

void StepSelectively(const Operator& op, const Token& token, std::span<double> state,
                     Vector& output) {
  const OperatorSpec& spec = op.spec;
  const int64_t rows = int64_t{spec.value_heads} * spec.value_dim;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t key_head = row / (rows / spec.key_heads);
    const Vector k = HeadOf(spec, token.at(Role::kKey), key_head, 1);
    const std::span<double> s = state.subspan(row * spec.key_dim, spec.key_dim);
    const double step = StepSize(op, token, row);
    const double x = token.at(Role::kValue)[row];
    for (int c = 0; c < spec.key_dim; ++c) {
      const double rate = std::exp(double{op.parameters.a_log[row * spec.key_dim + c]});
      s[c] = std::exp(-rate * step) * s[c] + step * x * k[c];
    }
    output.push_back(Dot(s, HeadOf(spec, token.at(Role::kQuery), key_head, spec.q_scale)) +
                     op.parameters.d[row] * x);
  }
}

void EraseAndAdd(const Operator& op, const Token& token, std::span<double> state, Vector& output) {
  const OperatorSpec& spec = op.spec;
  for (int64_t head = 0; head < spec.value_heads; ++head) {
    const int64_t key_head = head / spec.heads_per_key_head();
    const int64_t first = head * spec.key_dim;
    const Vector r = HeadOf(spec, token.at(Role::kQuery), key_head, spec.q_scale);
    const Vector k = HeadOf(spec, token.at(Role::kKey), key_head, 1);
    Vector kappa = k;
    for (int c = 0; c < spec.key_dim; ++c) kappa[c] *= op.parameters.k_k[first + c];
    const double norm = std::max(std::sqrt(Dot(kappa, kappa)), 1e-12);

    Vector decay(spec.key_dim);
    Vector a(spec.key_dim);
    for (int c = 0; c < spec.key_dim; ++c) {
      kappa[c] /= norm;
      decay[c] = std::exp(LogDecay(op, token, head, c));
      a[c] = Beta(op, token, first + c);
    }
    for (int64_t row = head * spec.value_dim; row < (head + 1) * spec.value_dim; ++row) {
      const std::span<double> s = state.subspan(row * spec.key_dim, spec.key_dim);
      const double recalled = Dot(s, kappa);
      const double v = token.at(Role::kValue)[row];
      for (int c = 0; c < spec.key_dim; ++c) {
        s[c] = s[c] * decay[c] - recalled * kappa[c] * a[c] +
               v * k[c] * (1 + (a[c] - 1) * op.parameters.k_a[first + c]);
      }
      output.push_back(Dot(s, r));
    }
  }
}

// One of a head's keys or queries: `role`, with its bias, rotated by `angles`.
Vector Rotated(const Operator& op, const Token& token, Role role, int64_t head, int64_t readout,
               std::span<const double> angles) {
  const OperatorSpec& spec = op.spec;
  const int64_t key_head = head / spec.heads_per_key_head();
  Vector x = HeadOf(spec, token.at(role), readout * spec.key_heads + key_head, 1);
  const std::vector<float>& bias = role == Role::kKey ? op.parameters.b_bias : op.parameters.c_bias;
  for (size_t c = 0; c < x.size(); ++c) {
    x[c] += bias[(head * spec.readouts() + readout) * x.size() + c];
  }
  for (size_t j = 0; j < angles.size(); ++j) {
    double& real = spec.mimo_rank > 0 ? x[j] : x[2 * j];
    double& imaginary = spec.mimo_rank > 0 ? x[j + x.size() / 2] : x[2 * j + 1];
    const std::complex turned = std::complex(real, imaginary) * std::polar(1.0, angles[j]);
    real = turned.real();
    imaginary = turned.imag();
  }
  return x;
}

void StepByTrapezoid(const Operator& op, const Token& token, std::span<double> state,
                     Vector& output) {
  const OperatorSpec& spec = op.spec;
  const int64_t heads = spec.value_heads;
  const int64_t rank = spec.readouts();
  const int64_t rows = spec.value_dim;
  const int64_t columns = spec.key_dim;
  const std::span last_keys = state.subspan(heads * rows * columns);
  const std::span last_values = last_keys.subspan(heads * rank * columns);
  const std::span all_angles = last_values.subspan(heads * rank * rows);
  output.resize(output.size() + rank * heads * rows);
  const std::span y = std::span(output).last(rank * heads * rows);

  for (int64_t head = 0; head < heads; ++head) {
    const double step = StepSize(op, token, head);
    const double a = token.at(Role::kRate)[head];
    const double rate = spec.gate == Gate::kSoftplus ? Softplus(a) : a >= 0 ? 1 + a : 1 / (1 - a);
    const double decay = std::exp(-std::max<double>(rate, spec.min_rate) * step);
    const double share = Beta(op, token, head);
    const std::span angles = all_angles.subspan(head * spec.angles, spec.angles);
    for (int j = 0; j < spec.angles; ++j) {
      const double turn = std::numbers::pi * std::tanh(token.at(Role::kAngle)[j]) * step;
      angles[j] = std::remainder(angles[j] + turn, 2 * std::numbers::pi);
    }

    const std::span s = state.subspan(head * rows * columns, rows * columns);
    const auto add_carry = [&](double weight) {
      for (int64_t m = head * rank; m < (head + 1) * rank; ++m) {
        for (int64_t i = 0; i < rows * columns; ++i) {
          s[i] +=
              weight * last_values[m * rows + i / columns] * last_keys[m * columns + i % columns];
        }
      }
    };
    add_carry((1 - share) * step);
    for (double& element : s) element *= decay;
    for (int64_t m = 0; m < rank; ++m) {
      std::ranges::copy(Rotated(op, token, Role::kKey, head, m, angles),
                        &last_keys[(head * rank + m) * columns]);
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t index = (head * rank + m) * rows + row;
        last_values[index] = token.at(Role::kValue)[head * rows + row] *
                             (spec.mimo_rank > 0 ? op.parameters.mimo_x[index] : 1);
      }
    }
    add_carry(share * step);

    for (int64_t m = 0; m < rank; ++m) {
      const Vector q = Rotated(op, token, Role::kQuery, head, m, angles);
      for (int64_t row = 0; row < rows; ++row) {
        y[(m * heads + head) * rows + row] =
            spec.q_scale * Dot(s.subspan(row * columns, columns), q) +
            op.parameters.d[head] * last_values[(head * rank + m) * rows + row];
      }
    }
  }
}

void StepDiagonal(const Token& token, std::span<double> state, Vector& output) {
  const Vector& g = token.at(Role::kGate);
  const Vector& m = token.at(Role::kValue);
  for (size_t i = 0; i < state.size(); ++i) {
    state[i] = (1 - g[i]) * state[i] + g[i] * m[i];
    output.push_back(state[i]);
  }
}

}  // namespace

std::vector<double> Advance(const Operator& op, std::span<const std::byte> records,
                            std::span<double> state) {
  const int64_t record_bytes = InputBytesPerToken(op.spec);
  Vector output;
  for (size_t at = 0; at < records.size(); at += record_bytes) {
    const Token token = ReadToken(op.spec, &records[at]);
    if (HasVectorState(op.spec.family)) {
      StepDiagonal(token, state, output);
    } else if (HasElementDecay(op.spec.family)) {
      StepSelectively(op, token, state, output);
    } else if (ErasesAndAdds(op.spec.family)) {
      EraseAndAdd(op, token, state, output);
    } else if (IsTrapezoidal(op.spec.family)) {
      StepByTrapezoid(op, token, state, output);
    } else {
      StepMatrix(op, token, state, output);
    }
  }
  return output;
}

}  // namespace rondo::reference
