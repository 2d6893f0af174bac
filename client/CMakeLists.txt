add_library(
  rondo_client STATIC
  append_stream.cc
  client.cc
  client_streams.cc
  connection.cc
  messages.cc
  model.cc
  pipeline.cc
  reason.cc
  retry.cc
  sequencer.cc
  session.cc
  session_generate.cc
  shared_memory.cc
  snapshot.cc
  tensor.cc
  watchdog.cc
  wire.cc
  wire_generate.cc)
target_link_libraries(
  rondo_client
  PUBLIC rondo_kernels absl::function_ref absl::status absl::statusor
  PRIVATE rondo_proto rondo_safetensors absl::cleanup absl::hash absl::random_random
          absl::status_macros absl::str_format absl::strings OpenSSL::Crypto)

add_subdirectory(command)
include(${PROJECT_SOURCE_DIR}/cmake/package.cmake)
