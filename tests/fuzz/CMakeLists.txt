add_library(rondo_mutation_test OBJECT mutation_test.cc)
target_link_libraries(rondo_mutation_test PRIVATE GTest::gtest)
add_library(rondo_write_seeds OBJECT write_seeds.cc)

# rondo_fuzzer(NAME LIBRARY...) makes NAME_fuzz_test, and in the build of run.sh NAME_fuzzer too.
function(rondo_fuzzer name)
  rondo_test(${name}_fuzz_test SOURCES ${name}_fuzzer.cc LIBRARIES rondo_mutation_test ${ARGN}
             LABELS asan)
  if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
    add_executable(${name}_fuzzer ${name}_fuzzer.cc)
    target_link_libraries(${name}_fuzzer PRIVATE rondo_write_seeds ${ARGN} -fsanitize=fuzzer)
  endif()
endfunction()

rondo_fuzzer(safetensors rondo_safetensors)
rondo_fuzzer(snapshot rondo_store)
rondo_fuzzer(request rondo_proto rondo_random_checkpoint rondo_rpc)
