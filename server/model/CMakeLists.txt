find_package(RapidJSON CONFIG REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(
  rondo_model STATIC
  architectures/architectures.cc
  architectures/echo.cc
  architectures/falcon_h1.cc
  architectures/fla.cc
  architectures/granite.cc
  architectures/kimi_linear.cc
  architectures/lfm2.cc
  architectures/llama.cc
  architectures/mamba.cc
  architectures/mamba2.cc
  architectures/mamba3.cc
  architectures/nemotron_h.cc
  architectures/olmo_hybrid.cc
  architectures/qwen3_5.cc
  architectures/rwkv7.cc
  block_readers.cc
  checkpoint.cc
  checkpoint_matrices.cc
  examples.cc
  fingerprint.cc
  latent_heads.cc
  layer_types.cc
  linear.cc
  load.cc
  mixture.cc
  model.cc
  module.cc
  mtp_builder.cc
  network_builder.cc
  parameters.cc
  quantization.cc
  recurrent_blocks.cc
  rotary.cc
  sampling_options.cc
  settings.cc
  stack_fingerprint.cc
  stage_builder.cc)
target_link_libraries(
  rondo_model
  PUBLIC rondo_backend absl::statusor
  PRIVATE rondo_base rondo_kernels_cpu rondo_text rondo_safetensors absl::strings RapidJSON spdlog::spdlog Threads::Threads ${XXHASH_LIBRARY})
