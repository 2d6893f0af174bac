#include "tests/kernels/experts_rig.h"

#include "server/backend/cuda/expert_stages.h"

namespace rondo::test {

absl::Status ExpertsRig::Load(const RandomExperts& experts, DType dtype, int copies) {
  for (int copy = 0; copy < copies; ++copy) {
    ABSL_ASSIGN_OR_RETURN(layers_.emplace_back(),
                          cuda::AddExperts(experts.stage(), dtype, weights_, [](int64_t) {}));
  }
  batch_.rows = {.dtype = dtype, .stride = experts.row_width()};
  batch_.logits = {.dtype = DType::kFp32, .stride = experts.stage().routing.logits()};
  return absl::OkStatus();
}

absl::Status ExpertsRig::SetBatch(std::span<const std::byte> inputs,
                                  std::span<const float> logits) {
  const int64_t tokens = std::ssize(logits) / batch_.logits.stride;
  const int64_t input_bytes = std::ssize(inputs) / tokens;
  const int64_t row_bytes = batch_.rows.stride * SizeOf(batch_.rows.dtype);
  std::vector rows(tokens * row_bytes, std::byte{0xff});  // NaN.
  for (int64_t token = 0; token < tokens; ++token) {
    std::copy_n(&inputs[token * input_bytes], input_bytes, &rows[token * row_bytes]);
  }
  ABSL_ASSIGN_OR_RETURN(rows_, cuda::Upload<std::byte>(rows, "rows"));
  ABSL_ASSIGN_OR_RETURN(logits_, cuda::Upload(logits, "logits"));
  ABSL_ASSIGN_OR_RETURN(workspace_, cuda::AllocateDevice<std::byte>(
                                        ExpertsWorkspaceBytes(layers_.front(), tokens), "experts"));
  batch_.rows.data = rows_.get();
  batch_.logits.data = reinterpret_cast<std::byte*>(logits_.get());
  batch_.rows.count = batch_.logits.count = static_cast<int>(tokens);
  batch_.workspace = workspace_.get();
  return absl::OkStatus();
}

absl::Status ExpertsRig::SetNorm(std::span<const float> residual, std::span<const float> weight,
                                 float addend_scale, float epsilon) {
  ABSL_ASSIGN_OR_RETURN(residual_, cuda::Upload(residual, "a residual"));
  ABSL_ASSIGN_OR_RETURN(norm_weight_, cuda::Upload(weight, "a norm"));
  batch_.normalize = {.residual = residual_.get(),
                      .addend_scale = addend_scale,
                      .out = {layers_.front().out, static_cast<int>(weight.size())},
                      .weight = norm_weight_.get(),
                      .epsilon = epsilon};
  return absl::OkStatus();
}

absl::Status ExpertsRig::Enqueue(const cuda::Gpu& gpu, cudaStream_t stream) {
  batch_.gpu = gpu;
  const cuda::ExpertsLayer& layer = layers_[launches_++ % layers_.size()];
  return cuda::Check(LaunchExperts(layer, batch_, {stream, CanOverlap(gpu)}), "launch experts");
}

absl::StatusOr<std::vector<std::byte>> ExpertsRig::Outputs() const {
  const cuda::Rows& rows = batch_.rows;
  const int64_t bytes = layers_.front().down.layout.outputs * SizeOf(rows.dtype);
  std::vector<std::byte> outputs(rows.count * bytes);
  ABSL_RETURN_IF_ERROR(cuda::Check(
      cudaMemcpy2D(outputs.data(), bytes, rows.At(0, layers_.front().out),
                   rows.stride * SizeOf(rows.dtype), bytes, rows.count, cudaMemcpyDeviceToHost),
      "read the outputs"));
  return outputs;
}

absl::StatusOr<std::vector<float>> ExpertsRig::Residual() const {
  std::vector<float> residual(int64_t{batch_.rows.count} * batch_.normalize.out.count);
  ABSL_RETURN_IF_ERROR(
      cuda::Check(cudaMemcpy(residual.data(), residual_.get(), residual.size() * sizeof(float),
                             cudaMemcpyDeviceToHost),
                  "read the residual"));
  return residual;
}

}  // namespace rondo::test
