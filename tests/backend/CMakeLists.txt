rondo_test(
  backend_test
  SOURCES contract_test.cc journal_planner_test.cc
  LIBRARIES rondo_test_rig
  LABELS gpu asan)
