add_library(rondo_safetensors STATIC element_type.cc header.cc safetensors.cc)
target_link_libraries(
  rondo_safetensors
  PUBLIC rondo_kernels absl::status absl::statusor
  PRIVATE absl::cleanup absl::status_macros absl::strings
          $<BUILD_LOCAL_INTERFACE:RapidJSON>)
