// Kernels for the shapes that published `rwkv7`, `mamba3` and `mamba1` models have, with 16-bit
// inputs. LaunchRecurrent picks them by the layer alone, since their bits differ from those of the
// kernels for any shape.
#pragma once

#include "kernels/cuda/launch.h"

namespace rondo::cuda {

bool IsPublishedRwkv7(const OperatorSpec& spec);
cudaError_t LaunchRwkv7(const Batch& batch, cudaStream_t stream);

bool IsPublishedMamba3(const OperatorSpec& spec);
cudaError_t LaunchMamba3(const Batch& batch, cudaStream_t stream);

// In a batch with a segment of more than kMaxDecodeTokens, every segment must persist its state.
bool IsPublishedMamba1(const OperatorSpec& spec);
cudaError_t LaunchMamba1(const Batch& batch, cudaStream_t stream);

}  // namespace rondo::cuda
