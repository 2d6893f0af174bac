#include "kernels/reference/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>

namespace rondo::reference {
namespace {

double RoundTo(DType dtype, double value) {
  std::array<std::byte, sizeof(float)> element;
  StoreElement(dtype, static_cast<float>(value), element.data(), 0);
  return LoadElement(dtype, element.data(), 0);
}

int64_t TokensIn(const KeyValueCache& cache, const AttentionSpec& spec) {
  return std::ssize(cache.keys) / spec.key_heads / spec.head_dim;
}

// Normalises, rotates and rounds each head of a query or a key.
std::vector<double> Encode(const Attention& attention, DType dtype, std::span<const double> heads,
                           std::span<const float> norm, int64_t position) {
  const size_t dim = attention.spec.head_dim;
  const auto& [frequencies, rotary_scale] = attention.rotary;
  std::vector<double> encoded(heads.begin(), heads.end());
  for (size_t first = 0; first < encoded.size(); first += dim) {
    const std::span<double> x(&encoded[first], dim);
    const double rms =
        std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / dim + attention.epsilon);
    for (size_t j = 0; j < norm.size(); ++j) x[j] *= norm[j] / rms;
    for (size_t j = 0; j < frequencies.size(); ++j) {
      const double angle = static_cast<float>(position) * frequencies[j];
      const double a = x[j];
      const double b = x[j + frequencies.size()];
      x[j] = rotary_scale * (a * std::cos(angle) - b * std::sin(angle));
      x[j + frequencies.size()] = rotary_scale * (b * std::cos(angle) + a * std::sin(angle));
    }
    for (double& value : x) value = RoundTo(dtype, value);
  }
  return encoded;
}

}  // namespace

void Append(const Attention& attention, DType dtype, const AttentionInputs& token,
            KeyValueCache& cache) {
  const std::vector<double> key =
      Encode(attention, dtype, token.key, attention.key_norm, TokensIn(cache, attention.spec));
  cache.keys.insert(cache.keys.end(), key.begin(), key.end());
  cache.values.insert(cache.values.end(), token.value.begin(), token.value.end());
}

std::vector<double> Attend(const Attention& attention, DType dtype, const AttentionInputs& token,
                           KeyValueCache& cache) {
  const AttentionSpec& spec = attention.spec;
  const int64_t dim = spec.head_dim;
  const int64_t position = TokensIn(cache, spec);
  const int64_t first = spec.window == 0 ? 0 : std::max<int64_t>(0, position + 1 - spec.window);
  Append(attention, dtype, token, cache);
  const std::vector<double> query =
      Encode(attention, dtype, token.query, attention.query_norm, position);

  std::vector<double> out(query.size());
  std::vector<double> scores(position + 1 - first);
  for (int head = 0; head < spec.query_heads; ++head) {
    const int key_head = head / (spec.query_heads / spec.key_heads);
    const auto offset = [&](size_t j) { return ((first + j) * spec.key_heads + key_head) * dim; };
    const double* q = &query[head * dim];
    for (size_t j = 0; j < scores.size(); ++j) {
      scores[j] = spec.scale * std::inner_product(q, q + dim, &cache.keys[offset(j)], 0.0);
    }
    const double most = std::ranges::max(scores);
    for (double& score : scores) score = std::exp(score - most);
    const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
    for (size_t j = 0; j < scores.size(); ++j) {
      const double weight = scores[j] / sum;
      for (int c = 0; c < dim; ++c) out[head * dim + c] += weight * cache.values[offset(j) + c];
    }
  }
  for (size_t i = 0; i < token.gate.size(); ++i) out[i] /= 1 + std::exp(-token.gate[i]);
  return out;
}

}  // namespace rondo::reference
