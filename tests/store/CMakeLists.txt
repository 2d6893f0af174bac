rondo_test(store_test SOURCES folder_test.cc snapshot_test.cc LIBRARIES rondo_store LABELS asan tsan)
