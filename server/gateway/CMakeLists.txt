add_library(rondo_gateway STATIC calls.cc reasoning.cc replies.cc requests.cc service.cc)
target_link_libraries(
  rondo_gateway
  PUBLIC rondo_rpc
  PRIVATE rondo_proto rondo_vllm_proto absl::str_format)
