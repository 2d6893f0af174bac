// The kernel of a product: one panel of weights, times some tokens.
//
// Each lane of a vector sums one row of the weights, a chunk at a time and in the order of the
// columns. So a token's bits do not depend on the other tokens. Floats and FP8 are widened and
// multiplied in fp32. 4-bit weights are multiplied as integers, whose sum is exact within a chunk.
#pragma once

#include <cstdint>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/packed_tokens.h"

namespace rondo::cpu {

// sums[token] += panel · in[first_token + token], for one token or an even number. `sums` is
// [tokens, PanelRows()].
void AddPanelProduct(const Panel& panel, const PackedTokens& in, int64_t first_token,
                     int64_t tokens, float* sums);

}  // namespace rondo::cpu
