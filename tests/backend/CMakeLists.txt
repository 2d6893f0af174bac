rondo_test(workers_test SOURCES workers_test.cc LIBRARIES rondo_backend_cpu LABELS tsan)

rondo_test(
  backend_test
  SOURCES checkpoint_test.cc contract_test.cc decode_test.cc draws_reference.cc
          draws_test.cc experts_test.cc journal_planner_test.cc mtp_test.cc network_test.cc pages_test.cc
          product_test.cc range_test.cc wide_product_test.cc window_test.cc
  LIBRARIES rondo_test_rig rondo_model rondo_random_checkpoint
  LABELS gpu asan)
if(RONDO_CUDA)
  target_sources(backend_test PRIVATE run_ahead_test.cc turnstile_test.cc)
  target_link_libraries(backend_test PRIVATE rondo_backend_cuda)
endif()

if(RONDO_CUDA)
  rondo_test(
    quantized_product_test
    SOURCES quantized_product_test.cc
    LIBRARIES rondo_test_rig rondo_model rondo_random_checkpoint
    LABELS gpu)
endif()
