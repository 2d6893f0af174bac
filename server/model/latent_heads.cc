#include "server/model/latent_heads.h"

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace rondo {

ProjectHeads AbsorbKeys(const LatentAttention& block, Columns in, Columns out) {
  const AttentionSpec& spec = block.spec;
  const int64_t latent = spec.latent_dim;
  const int64_t shared = spec.head_dim - latent;
  const int64_t columns = block.key_dim + shared;
  const int64_t head_floats = spec.head_dim * columns;
  const auto storage = std::make_shared<std::vector<float>>(spec.query_heads * head_floats);

  ProjectHeads stage = {.in = in, .out = out, .storage = storage};
  std::vector<float> keys(block.key_dim * latent);
  for (int64_t head = 0; head < spec.query_heads; ++head) {
    ReadRows(block.expansion.weight, head * (block.key_dim + block.value_dim), block.key_dim,
             DType::kFp32, std::as_writable_bytes(std::span(keys)));
    const std::span weight = std::span(*storage).subspan(head * head_floats, head_floats);
    for (int64_t i = 0; i < std::ssize(keys); ++i) {
      weight[i % latent * columns + i / latent] = keys[i];
    }
    for (int64_t i = 0; i < shared; ++i) weight[(latent + i) * columns + block.key_dim + i] = 1;
    stage.weights.push_back(
        {.columns = columns,
         .blocks = {{.rows = spec.head_dim, .data = std::as_bytes(weight).data()}}});
  }
  return stage;
}

ProjectHeads ExpandValues(const LatentAttention& block, Columns in, Columns out) {
  ProjectHeads stage = {.in = in, .out = out};
  for (int head = 0; head < block.spec.query_heads; ++head) {
    const int first = head * (block.key_dim + block.value_dim) + block.key_dim;
    stage.weights.push_back(block.expansion.Rows(first, block.value_dim).weight);
  }
  return stage;
}

}  // namespace rondo
