add_library(rondo_triton STATIC catalog.cc inference.cc service.cc translation.cc)
target_link_libraries(
  rondo_triton
  PUBLIC rondo_rpc
  PRIVATE rondo_inference_proto rondo_proto)
