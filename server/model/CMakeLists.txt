add_library(rondo_model STATIC examples.cc model.cc parameters.cc)
target_link_libraries(
  rondo_model
  PUBLIC rondo_kernels absl::statusor
  PRIVATE rondo_safetensors absl::strings)
