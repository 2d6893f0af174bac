rondo_test(
  kernels_test
  SOURCES accuracy_test.cc long_prefill_test.cc range_check_test.cc
  LIBRARIES rondo_test_rig rondo_kernels_cpu
  LABELS gpu)
rondo_test(
  cpu_product_test
  SOURCES cpu_product_test.cc cpu_vectors_test.cc
  LIBRARIES rondo_test_support rondo_kernels_cpu hwy::hwy)
if(RONDO_CUDA)
  add_library(rondo_attention_rig STATIC attention_rig.cc)
  target_link_libraries(rondo_attention_rig PUBLIC rondo_test_support rondo_backend_cuda)

  add_library(rondo_experts_rig STATIC experts_rig.cc)
  target_link_libraries(rondo_experts_rig PUBLIC rondo_test_support rondo_backend_cuda)

  target_sources(kernels_test PRIVATE attention_test.cc experts_test.cc scale_test.cc)
  target_link_libraries(kernels_test PRIVATE rondo_attention_rig rondo_experts_rig rondo_gpu_workload)

  rondo_test(launch_test SOURCES launch_test.cc LIBRARIES rondo_kernels_cuda)
  target_link_options(launch_test PRIVATE LINKER:--wrap=cudaFuncSetAttribute,--wrap=cudaLaunchKernelExC)
endif()
