// Causal attention with grouped heads, as data. For the token at position p, and each query head h:
//
//   q, k = the token's query and key, each normalised if it has a norm, and then rotated
//   out  = softmax(scale * q · k_j) · v_j      over the positions j <= p within the window
//   out *= sigmoid(gate)                       if there is a gate
//
// Head h reads key head h / (query_heads / key_heads). Queries and keys are rounded to the dtype
// once, after their rotation. kernels/page.h says where keys and values are kept.
#pragma once

#include <vector>

namespace rondo {

inline constexpr int kMinAttentionDim = 32;
inline constexpr int kMaxAttentionDim = 256;
inline constexpr int kAttentionDimMultiple = 16;

inline constexpr int kMaxLatentDim = 512;
inline constexpr int kMaxLatentKeyDim = 576;
inline constexpr int kLatentDimMultiple = 8;

struct AttentionSpec {
  bool operator==(const AttentionSpec&) const = default;

  constexpr int value_dim() const { return latent_dim > 0 ? latent_dim : head_dim; }
  // The blocks of [tokens, head_dim] that a page has for the layer.
  constexpr int cached_heads() const { return latent_dim > 0 ? key_heads : 2 * key_heads; }

  int query_heads = 0;  // A multiple of key_heads. With none, a layer only stores keys and values.
  int key_heads = 0;
  int head_dim = 0;  // Within the bounds above, and a multiple of kAttentionDimMultiple.
  float scale = 1;
  int window = 0;  // A token sees itself and window - 1 before it. With 0 it sees them all.

  // If positive, this is latent attention: a value is the first so many channels of its key, and
  // pages hold only keys. It has one key head, and no norm, rotation, window or gate. Its two sizes
  // are multiples of kLatentDimMultiple, up to the bounds above.
  int latent_dim = 0;
};

// Rotary position embedding. With R = 2 * frequencies.size(), channels j and j + R / 2 of each head
// rotate by the fp32 product position * frequencies[j], and are then multiplied by `scale`.
// Channels from R on pass through.
struct Rotary {
  std::vector<float> frequencies;  // Empty for none.
  float scale = 1;
};

struct Attention {
  AttentionSpec spec;
  // Weights [head_dim] of an RMS norm over each head. Both are empty, or neither.
  std::vector<float> query_norm;
  std::vector<float> key_norm;
  float epsilon = 0;
  Rotary rotary;
};

}  // namespace rondo
