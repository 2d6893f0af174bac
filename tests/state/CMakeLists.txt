add_library(rondo_script STATIC script.cc)
target_link_libraries(rondo_script PUBLIC rondo_e2e_harness rondo_backend absl::status_macros)

rondo_test(
  state_test
  SOURCES crash_test.cc moves_test.cc page_transfers_test.cc pages_test.cc
          restart_test.cc same_bits_test.cc window_test.cc
  LIBRARIES rondo_script rondo_proto rondo_store
  LABELS gpu asan
  NEEDS rondo-server)

add_executable(rondo-state-bench bench.cc)
target_link_libraries(rondo-state-bench PRIVATE rondo_script absl::str_format
                                                $<$<BOOL:${RONDO_CUDA}>:rondo_backend_cuda>)
add_dependencies(rondo-state-bench rondo-server)
add_dependencies(gpu_tests rondo-state-bench)
install(TARGETS rondo-state-bench DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)
