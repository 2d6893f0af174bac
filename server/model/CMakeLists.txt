find_package(RapidJSON CONFIG REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(
  rondo_model STATIC
  architectures.cc
  checkpoint.cc
  examples.cc
  fingerprint.cc
  linear.cc
  load.cc
  model.cc
  module.cc
  network_builder.cc
  parameters.cc
  settings.cc)
target_link_libraries(
  rondo_model
  PUBLIC rondo_backend absl::statusor
  PRIVATE rondo_kernels_cpu rondo_safetensors absl::strings RapidJSON ${XXHASH_LIBRARY})
