#include "kernels/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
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

double StepSize(const Operator& op, const Token& token, int64_t head) {
  const double dt = token.at(Role::kGate)[head] + op.parameters.dt_bias[head];
  return std::clamp<double>(Softplus(dt), op.spec.dt_min, op.spec.dt_max);
}

double LogDecay(const Operator& op, const Token& token, int64_t head, int64_t channel) {
  const OperatorSpec& spec = op.spec;
  const int64_t index = HasChannelDecay(spec.family) ? head * spec.key_dim + channel : head;
  const double g = token.at(Role::kGate)[index];
  if (spec.family != Family::kSsd && spec.gate == Gate::kLog) return g;

  const double rate = std::exp(double{op.parameters.a_log[head]});
  if (spec.family == Family::kSsd) return -rate * StepSize(op, token, head);
  const double biased = g + op.parameters.dt_bias[index];
  if (spec.gate == Gate::kSoftplus) return -rate * Softplus(biased);
  return spec.lower_bound * Sigmoid(rate * biased);
}

double Beta(const Operator& op, const Token& token, int64_t head) {
  if (op.spec.family == Family::kSsd) return StepSize(op, token, head);
  if (!HasDeltaRule(op.spec.family)) return 1;
  return op.spec.beta_scale * Sigmoid(token.at(Role::kBeta)[head]);
}

void StepMatrix(const Operator& op, const Token& token, std::span<double> state, Vector& output) {
  const OperatorSpec& spec = op.spec;
  for (int64_t head = 0; head < spec.value_heads; ++head) {
    const int64_t key_head = head / (spec.value_heads / spec.key_heads);
    const Vector q = HeadOf(spec, token.at(Role::kQuery), key_head, spec.q_scale);
    const Vector k = HeadOf(spec, token.at(Role::kKey), key_head, 1);
    const double beta = Beta(op, token, head);
    const double skip = spec.family == Family::kSsd ? op.parameters.d[head] : 0;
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
    if (op.spec.family == Family::kDiagonal) {
      StepDiagonal(token, state, output);
    } else {
      StepMatrix(op, token, state, output);
    }
  }
  return output;
}

}  // namespace rondo::reference
