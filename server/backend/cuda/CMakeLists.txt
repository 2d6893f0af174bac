add_library(rondo_backend_cuda STATIC batch_plan.cc cuda_backend.cc handles.cc lane.cc)
target_link_libraries(
  rondo_backend_cuda
  PUBLIC rondo_backend rondo_kernels_cuda absl::status_macros
  PRIVATE absl::str_format absl::strings)
