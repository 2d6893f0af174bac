rondo_test(
  client_test
  SOURCES client_test.cc generation_test.cc language_command_test.cc lossy_proxy.cc
          shared_memory_test.cc sharing_test.cc
  LIBRARIES rondo_e2e_harness rondo_proto
  LABELS asan
  NEEDS rondo-server rondo)

add_test(NAME Package.AnOutsideProgramBuildsAndRuns
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package_test.sh ${PROJECT_BINARY_DIR})
set_tests_properties(Package.AnOutsideProgramBuildsAndRuns PROPERTIES TIMEOUT 300 LABELS all)
