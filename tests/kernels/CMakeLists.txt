rondo_test(
  kernels_test
  SOURCES accuracy_test.cc range_check_test.cc
  LIBRARIES rondo_test_rig rondo_kernels_cpu
  LABELS gpu)
if(RONDO_CUDA)
  add_library(rondo_attention_rig STATIC attention_rig.cc)
  target_link_libraries(rondo_attention_rig PUBLIC rondo_test_support rondo_backend_cuda)

  target_sources(kernels_test PRIVATE attention_test.cc scale_test.cc)
  target_link_libraries(kernels_test PRIVATE rondo_attention_rig rondo_gpu_workload)
endif()
