add_library(rondo_backend_cpu STATIC cpu_backend.cc expert_stages.cc guesser.cc head.cc runner.cc weights.cc workers.cc)
target_link_libraries(
  rondo_backend_cpu
  PUBLIC rondo_backend
  PRIVATE rondo_kernels_cpu absl::str_format hwy::hwy hwy::hwy_contrib Threads::Threads)
