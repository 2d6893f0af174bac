#include "kernels/network.h"

#include "kernels/mtp.h"

namespace rondo {

RecordLayout RecordLayoutOf(const Recur& stage, int64_t stride) {
  const int64_t size = SizeOf(stage.op.spec.dtype);
  return {.query = stage.query * size,
          .key = stage.key * size,
          .value = stage.value * size,
          .gate = stage.gate * size,
          .beta = stage.beta * size,
          .rate = stage.rate * size,
          .angle = stage.angle * size,
          .input_bytes = stride * size,
          .output_bytes = stride * size,
          .fp32_output = stage.fp32_out};
}

std::vector<const Matrix*> MatricesOf(const Stage& stage) {
  std::vector<const Matrix*> matrices;
  if (const auto* project = std::get_if<Project>(&stage)) {
    matrices.push_back(&project->weight);
  } else if (const auto* heads = std::get_if<ProjectHeads>(&stage)) {
    for (const Matrix& weight : heads->weights) matrices.push_back(&weight);
  } else if (const auto* mixture = std::get_if<Experts>(&stage)) {
    matrices.push_back(&mixture->router);
    for (const Expert& expert : mixture->experts) {
      matrices.insert(matrices.end(), {&expert.up, &expert.down});
    }
  }
  return matrices;
}

std::vector<const Matrix*> MatricesOf(const Network& network) {
  std::vector<const Matrix*> matrices;
  for (const Stage& stage : network.stages) {
    for (const Matrix* matrix : MatricesOf(stage)) matrices.push_back(matrix);
  }
  if (const auto& vocabulary = network.vocabulary) {
    matrices.push_back(&vocabulary->head);
    if (vocabulary->embedding != vocabulary->head) matrices.push_back(&vocabulary->embedding);
  }
  if (network.mtp) {
    for (const Stage& stage : network.mtp->network.stages) {
      for (const Matrix* matrix : MatricesOf(stage)) matrices.push_back(matrix);
    }
  }
  return matrices;
}

int64_t WeightBytes(const Network& network) {
  int64_t bytes = 0;
  for (const Matrix* matrix : MatricesOf(network)) bytes += WeightBytes(*matrix, network.dtype);
  return bytes;
}

}  // namespace rondo
