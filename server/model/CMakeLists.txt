find_package(RapidJSON CONFIG REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(
  rondo_model STATIC
  architectures/architectures.cc
  architectures/falcon_h1.cc
  architectures/fla.cc
  architectures/granite.cc
  architectures/kimi_linear.cc
  architectures/lfm2.cc
  architectures/llama.cc
  architectures/mamba2.cc
  architectures/nemotron_h.cc
  architectures/olmo_hybrid.cc
  architectures/qwen3_5.cc
  block_readers.cc
  checkpoint.cc
  examples.cc
  fingerprint.cc
  layer_types.cc
  linear.cc
  load.cc
  model.cc
  module.cc
  network_builder.cc
  parameters.cc
  rotary.cc
  settings.cc
  stack_fingerprint.cc)
target_link_libraries(
  rondo_model
  PUBLIC rondo_backend absl::statusor
  PRIVATE rondo_kernels_cpu rondo_safetensors absl::strings RapidJSON Threads::Threads ${XXHASH_LIBRARY})
