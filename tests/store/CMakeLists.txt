rondo_test(
  store_test
  SOURCES folder_test.cc pages_test.cc record_test.cc snapshot_test.cc tombstone_log_test.cc
  LIBRARIES rondo_store
  LABELS asan tsan)
