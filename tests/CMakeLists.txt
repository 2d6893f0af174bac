find_package(GTest CONFIG REQUIRED)

# Tests find their data beside the binaries, here and in a bundle.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/data ${PROJECT_BINARY_DIR}/data SYMBOLIC)

# rondo_test(NAME SOURCES ... [LIBRARIES ...] [LABELS ...] [NEEDS ...]) makes bin/NAME.
#
# Labels choose where else it runs: `gpu` in the bundle, `asan` and `tsan` under those sanitizers.
# Each label is also a target, LABEL_tests, that builds its tests. NEEDS lists programs it starts.
include(GoogleTest)
foreach(label gpu asan tsan)
  add_custom_target(${label}_tests)
endforeach()
function(rondo_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS;NEEDS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE rondo_test_main ${arg_LIBRARIES})
  if(arg_NEEDS)
    add_dependencies(${name} ${arg_NEEDS})
  endif()
  foreach(label IN LISTS arg_LABELS)
    add_dependencies(${label}_tests ${name})
  endforeach()
  if("gpu" IN_LIST arg_LABELS)
    install(TARGETS ${name} DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)
  endif()
  list(JOIN arg_LABELS "," labels)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300 LABELS "all,${labels}")
endfunction()

add_subdirectory(support)
add_subdirectory(safetensors)
add_subdirectory(kernels)
add_subdirectory(backend)
add_subdirectory(model)
add_subdirectory(text)
add_subdirectory(store)
add_subdirectory(server)
add_subdirectory(fleet)
add_subdirectory(rpc)
add_subdirectory(client)
add_subdirectory(e2e)
add_subdirectory(state)
add_subdirectory(fuzz)
add_subdirectory(bench)

install(TARGETS rondo-server rondo DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)
install(DIRECTORY data DESTINATION . COMPONENT bundle EXCLUDE_FROM_ALL)
