add_library(rondo_hash_backend STATIC hash_backend.cc)
target_link_libraries(rondo_hash_backend PUBLIC rondo_engine GTest::gmock)

rondo_test(
  scheduler_test
  SOURCES directory_test.cc generation_test.cc pages_test.cc prefix_cache_test.cc
          range_allocator_test.cc reply_cache_test.cc run_ahead_test.cc scheduler_test.cc
          sessionless_test.cc speculation_test.cc tiers_test.cc
  LIBRARIES rondo_hash_backend
  LABELS asan)

rondo_test(
  engine_test
  SOURCES engine_test.cc
  LIBRARIES rondo_hash_backend rondo_backend_cpu rondo_test_support
  LABELS asan tsan)

rondo_test(
  simulation_test
  SOURCES ledger.cc oracle.cc oracle_tokens.cc simulation.cc simulation_sessionless.cc
          simulation_test.cc simulation_transfers.cc small_server.cc
  LIBRARIES rondo_hash_backend
  LABELS asan)
