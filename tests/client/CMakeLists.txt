rondo_test(
  client_test
  SOURCES client_test.cc lossy_proxy.cc
  LIBRARIES rondo_e2e_harness rondo_proto
  LABELS asan
  NEEDS rondo-server rondo)
