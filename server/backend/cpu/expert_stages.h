// The stages of kernels/network.h that are many small products.
#pragma once

#include <cstdint>

#include "kernels/cpu/stages.h"
#include "kernels/network.h"
#include "server/backend/cpu/weights.h"
#include "server/backend/cpu/workers.h"

namespace rondo {

// The rows of a batch, and the means to work on them.
struct CpuBatch {
  cpu::Rows rows;
  int64_t tokens;
  Workers& workers;
  const CpuWeights& weights;
};

void ApplyExperts(const Experts& stage, const CpuBatch& batch);
void ApplyProjectHeads(const ProjectHeads& stage, const CpuBatch& batch);

}  // namespace rondo
