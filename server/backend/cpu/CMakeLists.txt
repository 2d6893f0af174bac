add_library(rondo_backend_cpu STATIC cpu_backend.cc runner.cc workers.cc)
target_link_libraries(
  rondo_backend_cpu
  PUBLIC rondo_backend
  PRIVATE rondo_kernels_cpu absl::str_format hwy::hwy hwy::hwy_contrib Threads::Threads)
