// Latent attention on the GPU: an Attend stage whose spec has a latent_dim. It takes what
// launch.h's kernels take, and keeps the same promises.
#pragma once

#include "kernels/cuda/attention/launch.h"

namespace rondo::cuda {

// As AttentionWorkspaceBytes.
int64_t LatentAttentionWorkspaceBytes(const AttentionSpec& spec, int decode_rows);

cudaError_t LaunchLatentAttention(const AttentionLayer& layer, const AttentionBatch& batch,
                                  Queue queue);

}  // namespace rondo::cuda
