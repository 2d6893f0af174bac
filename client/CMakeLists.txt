add_library(
  rondo_client STATIC
  append_stream.cc
  client.cc
  messages.cc
  model.cc
  pipeline.cc
  reason.cc
  retry.cc
  session.cc
  tensor.cc
  wire.cc)
target_link_libraries(
  rondo_client
  PUBLIC rondo_kernels absl::function_ref absl::status absl::statusor
  PRIVATE rondo_proto absl::hash absl::random_random absl::status_macros absl::str_format
          absl::strings)

add_subdirectory(command)
