rondo_test(
  backend_test
  SOURCES contract_test.cc journal_planner_test.cc network_test.cc pages_test.cc product_test.cc
  LIBRARIES rondo_test_rig rondo_model rondo_random_checkpoint
  LABELS gpu asan)
