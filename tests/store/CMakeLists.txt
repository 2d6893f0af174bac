rondo_test(store_test SOURCES folder_test.cc record_test.cc snapshot_test.cc LIBRARIES rondo_engine LABELS asan tsan)
