// Latent attention never expands its keys and values. With K and V the two parts of a head's
// expansion, c a token's latent and r its shared key channels,
//
//   [q; s] · [K c; r] = [Kᵀ q; s] · [c; r]      and      the sum of p V c = V (the sum of p c)
//
// So every head attends to the same rows [c; r], between two small products of its own.
#pragma once

#include "kernels/network.h"
#include "server/model/blocks.h"

namespace rondo {

// From each head's [q; s] to [Kᵀ q; s].
ProjectHeads AbsorbKeys(const LatentAttention& block, Columns in, Columns out);

// Multiplies each head by its V.
ProjectHeads ExpandValues(const LatentAttention& block, Columns in, Columns out);

}  // namespace rondo
