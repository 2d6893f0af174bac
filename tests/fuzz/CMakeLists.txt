add_library(rondo_mutation_test OBJECT mutation_test.cc)
target_link_libraries(rondo_mutation_test PRIVATE GTest::gtest)
add_library(rondo_write_seeds OBJECT write_seeds.cc)

# Makes NAME_fuzz_test, and NAME_fuzzer too in a build that is instrumented for libFuzzer.
function(rondo_fuzzer name library)
  rondo_test(${name}_fuzz_test SOURCES ${name}_fuzzer.cc LIBRARIES rondo_mutation_test ${library}
             LABELS asan)
  if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
    add_executable(${name}_fuzzer ${name}_fuzzer.cc)
    target_link_libraries(${name}_fuzzer PRIVATE rondo_write_seeds ${library} -fsanitize=fuzzer)
  endif()
endfunction()

rondo_fuzzer(safetensors rondo_safetensors)
rondo_fuzzer(snapshot rondo_store)
