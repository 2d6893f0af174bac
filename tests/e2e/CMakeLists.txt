add_subdirectory(harness)

rondo_test(
  e2e_test
  SOURCES access_test.cc command_test.cc drafts_test.cc exactly_once_test.cc guards_test.cc
          language_test.cc load_test.cc not_finite_test.cc operations_test.cc
          overload_test.cc pitfalls_test.cc
          protocol_test.cc refusals_test.cc sessions_test.cc shared_memory_test.cc
          vectors_test.cc
  LIBRARIES rondo_e2e_harness rondo_proto RapidJSON $<$<BOOL:${RONDO_CUDA}>:CUDA::cudart_static>
  LABELS gpu asan
  NEEDS rondo-server rondo)
