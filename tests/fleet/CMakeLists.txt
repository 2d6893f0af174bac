rondo_test(
  fleet_simulation_test
  SOURCES simulation_test.cc
  LIBRARIES rondo_hash_backend
  LABELS asan)
