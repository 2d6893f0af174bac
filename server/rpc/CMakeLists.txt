find_package(OpenSSL REQUIRED)

# Apart, so that TSan can test it without gRPC.
add_library(rondo_task_pool STATIC task_pool.cc)
target_link_libraries(rondo_task_pool PUBLIC absl::any_invocable absl::function_ref
                                             Threads::Threads)

add_library(
  rondo_rpc STATIC
  access.cc
  append_codec.cc
  append_reactors.cc
  export_reactor.cc
  generate_reactor.cc
  handoff.cc
  import_reactor.cc
  native_service.cc
  packing.cc
  parse.cc
  reflection_service.cc
  refusal_report.cc
  rewind_reactor.cc
  rpc_server.cc
  session_calls.cc
  shared_tensors.cc
  staged_appends.cc
  tensors.cc
  validation.cc
  wire.cc
  write_watchdog.cc)
target_link_libraries(
  rondo_rpc
  PUBLIC rondo_config rondo_engine rondo_metrics rondo_shared rondo_task_pool absl::synchronization
  PRIVATE rondo_kernels_cpu rondo_proto rondo_reflection_proto rondo_server_proto rondo_store
          OpenSSL::Crypto spdlog::spdlog)
