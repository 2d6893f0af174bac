if(RONDO_CUDA)
  add_executable(rondo-bench cases.cc main.cc negate.cu)
  target_link_libraries(rondo-bench PRIVATE rondo_gpu_workload CLI11::CLI11)

  add_executable(rondo-attention-bench attention.cc)
  target_link_libraries(rondo-attention-bench PRIVATE rondo_attention_rig CLI11::CLI11)

  add_executable(rondo-experts-bench experts.cc)
  target_link_libraries(rondo-experts-bench PRIVATE rondo_experts_rig rondo_kernels_cpu CLI11::CLI11)
  add_dependencies(gpu_tests rondo-experts-bench)
  install(TARGETS rondo-experts-bench DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)

  add_executable(rondo-wire-bench wire/load.cc wire/main.cc)
  target_link_libraries(rondo-wire-bench PRIVATE rondo_backend_cuda rondo_e2e_harness rondo_proto absl::check CLI11::CLI11)
  # Not with the harness's -O0.
  set_source_files_properties(wire/load.cc PROPERTIES COMPILE_OPTIONS -O2)

  add_executable(rondo-model-bench model/kernel_trace.cc model/main.cc model/random_network.cc model/sessions.cc)
  target_link_libraries(rondo-model-bench PRIVATE rondo_backend_cuda rondo_model rondo_random_checkpoint absl::str_format CLI11::CLI11)
  # Only --profile needs CUPTI, which is not part of the toolchain.
  find_path(CUPTI_INCLUDE_DIR cupti.h)
  find_library(CUPTI_LIBRARY NAMES cupti libcupti.so.13)
  if(CUPTI_INCLUDE_DIR AND CUPTI_LIBRARY)
    target_compile_definitions(rondo-model-bench PRIVATE RONDO_WITH_CUPTI)
    target_include_directories(rondo-model-bench SYSTEM PRIVATE ${CUPTI_INCLUDE_DIR})
    target_link_libraries(rondo-model-bench PRIVATE ${CUPTI_LIBRARY})
  endif()

  add_dependencies(gpu_tests rondo-bench rondo-attention-bench rondo-model-bench rondo-wire-bench)
  install(TARGETS rondo-bench rondo-attention-bench rondo-model-bench rondo-wire-bench DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)
  file(GLOB scripts CONFIGURE_DEPENDS *.py)
  install(FILES ${scripts} DESTINATION bench COMPONENT bundle EXCLUDE_FROM_ALL)
  install(DIRECTORY shapes DESTINATION bench COMPONENT bundle EXCLUDE_FROM_ALL)
endif()
