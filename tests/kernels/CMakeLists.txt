rondo_test(
  kernels_test
  SOURCES accuracy_test.cc range_check_test.cc
  LIBRARIES rondo_test_rig rondo_kernels_cpu
  LABELS gpu)
if(RONDO_CUDA)
  target_sources(kernels_test PRIVATE scale_test.cc)
  target_link_libraries(kernels_test PRIVATE rondo_gpu_workload)
endif()
