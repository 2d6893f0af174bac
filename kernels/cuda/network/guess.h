// The step before, between and after the passes of a multi-token prediction (MTP) head, which
// drafts tokens for speculation: see kernels/mtp.h. Pointers are the device's, and the launcher
// only enqueues work.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/network/launch.h"

namespace rondo::cuda {

// A run whose first token is known, and whose next `count` tokens are to be guessed.
struct alignas(16) GuessedRun {
  const float* kept;  // The model's hidden state before the first token. Null for zeros.
  int32_t* ids;       // Its tokens, among the batch's.
  int32_t* guesses;   // Also gets the guesses. May be pinned host memory.
  int32_t count;
};

struct GuessArguments {
  const GuessedRun* runs;
  int passes;  // How many the head has made so far.
  Rows rows;   // One for each run.
  int input;   // The first columns of the head's input and output.
  int output;
  int hidden_size;
  int candidates;
  const std::byte* embedding;
  float* residual;
};

// Takes each run's guess from the last pass, if any, and writes the input of the next.
cudaError_t LaunchGuess(const GuessArguments& arguments, cudaStream_t stream);

}  // namespace rondo::cuda
