find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(
  rondo_rpc STATIC
  access.cc
  append_codec.cc
  append_reactors.cc
  export_reactor.cc
  generate_reactor.cc
  generate_settings.cc
  generation_relay.cc
  handoff.cc
  health_service.cc
  import_reactor.cc
  native_service.cc
  packing.cc
  parse.cc
  port.cc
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
  PUBLIC rondo_config rondo_engine rondo_grammar rondo_metrics rondo_net rondo_shared
  PRIVATE rondo_kernels_cpu rondo_proto rondo_reflection_proto rondo_server_proto rondo_store
          absl::random_random absl::str_format OpenSSL::Crypto spdlog::spdlog ${XXHASH_LIBRARY})
