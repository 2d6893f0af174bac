rondo_test(
  rpc_test
  SOURCES access_test.cc config_test.cc generate_settings_test.cc packing_test.cc
          stall_timer_test.cc stream_test.cc wire_test.cc
  LIBRARIES rondo_rpc rondo_proto rondo_hash_backend rondo_random_checkpoint rondo_safetensors
            rondo_test_support spdlog::spdlog
  LABELS asan)

rondo_test(task_pool_test SOURCES task_pool_test.cc LIBRARIES rondo_base LABELS asan tsan)
