add_library(
  rondo_rpc STATIC
  append_codec.cc
  append_exchange.cc
  append_reactors.cc
  reply_pool.cc
  rewind_reactor.cc
  rpc_server.cc
  transfer_reactors.cc
  validation.cc
  wire.cc)
target_link_libraries(
  rondo_rpc
  PUBLIC rondo_config rondo_engine rondo_metrics
  PRIVATE rondo_kernels_cpu rondo_proto rondo_server_proto gRPC::grpc++_reflection spdlog::spdlog)
