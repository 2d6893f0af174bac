add_library(rondo_test_main STATIC folders.cc test_main.cc)
set_target_properties(rondo_test_main PROPERTIES UNITY_BUILD OFF) # A program may have its own main.
target_link_libraries(rondo_test_main PUBLIC GTest::gmock GTest::gtest)
if(RONDO_CUDA)
  target_link_libraries(rondo_test_main PRIVATE CUDA::cudart_static)
endif()

add_library(openssl_exit_probe MODULE openssl_exit_probe.cc)
target_link_libraries(openssl_exit_probe PRIVATE OpenSSL::Crypto)
set_target_properties(openssl_exit_probe PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_library(rondo_test_support STATIC random_experts.cc random_matrix.cc random_operator.cc tolerance.cc)
target_link_libraries(rondo_test_support PUBLIC rondo_kernels_reference PRIVATE rondo_kernels_cpu absl::str_format)

add_library(rondo_test_rig STATIC program_rig.cc rig.cc rig_pages.cc)
target_link_libraries(rondo_test_rig PUBLIC rondo_test_support rondo_test_main rondo_backend_cpu)

if(RONDO_CUDA)
  target_link_libraries(rondo_test_rig PUBLIC rondo_backend_cuda)
  add_library(rondo_gpu_workload STATIC gpu_workload.cc)
  target_link_libraries(rondo_gpu_workload PUBLIC rondo_test_support rondo_backend_cuda)
endif()
