add_subdirectory(base)
add_subdirectory(backend)
add_subdirectory(text)
add_subdirectory(core)
add_subdirectory(model)
add_subdirectory(config)
add_subdirectory(store)
add_subdirectory(engine)
add_subdirectory(shared)
add_subdirectory(net)
add_subdirectory(metrics)
add_subdirectory(rpc)
add_subdirectory(triton)
add_subdirectory(gateway)
add_subdirectory(fleet)

add_executable(rondo-server flags.cc logging.cc main.cc reports.cc)
target_link_libraries(
  rondo-server
  PRIVATE rondo_fleet
          rondo_gateway
          rondo_rpc
          rondo_triton
          rondo_backend_cpu
          $<$<BOOL:${RONDO_CUDA}>:rondo_backend_cuda>
          absl::log_globals
          absl::log_initialize
          absl::log_sink_registry
          absl::random_random
          CLI11::CLI11
          OpenSSL::Crypto
          RapidJSON
          spdlog::spdlog
          utf8_range::utf8_validity)

# An append's memory is allocated on one thread and freed on another, at which glibc is slow. A
# sanitizer brings its own allocator.
if(NOT RONDO_SANITIZER)
  find_library(TCMALLOC_LIBRARY tcmalloc_minimal REQUIRED)
  target_link_libraries(rondo-server PRIVATE ${TCMALLOC_LIBRARY})
  target_compile_definitions(rondo-server PRIVATE RONDO_WITH_TCMALLOC)
endif()
