add_library(
  rondo_backend_cuda STATIC
  batch_plan.cc
  cuda_backend.cc
  cuda_memory.cc
  expert_stages.cc
  fusion.cc
  fusion_plan.cc
  gemm.cc
  graph_cache.cc
  guesser.cc
  handles.cc
  head.cc
  lane.cc
  network_runner.cc
  operator_runner.cc
  page_tables.cc
  quantized_gemm.cc
  quantized_weights.cc
  rule_buffer.cc
  result_checker.cc
  stages.cc
  state_copier.cc
  weights.cc)
target_link_libraries(
  rondo_backend_cuda
  PUBLIC rondo_backend rondo_base rondo_kernels_cuda absl::status_macros
  PRIVATE rondo_kernels_cpu CUDA::cublasLt absl::flat_hash_map absl::str_format absl::strings spdlog::spdlog)
