if(RONDO_CUDA)
  add_executable(rondo-bench cases.cc main.cc negate.cu)
  target_link_libraries(rondo-bench PRIVATE rondo_gpu_workload CLI11::CLI11)

  add_executable(rondo-attention-bench attention.cc)
  target_link_libraries(rondo-attention-bench PRIVATE rondo_attention_rig CLI11::CLI11)

  add_executable(rondo-wire-bench wire/load.cc wire/main.cc)
  target_link_libraries(rondo-wire-bench PRIVATE rondo_backend_cuda rondo_e2e_harness rondo_proto absl::check CLI11::CLI11)
  # Not with the harness's -O0.
  set_source_files_properties(wire/load.cc PROPERTIES COMPILE_OPTIONS -O2)
  add_dependencies(gpu_tests rondo-bench rondo-attention-bench rondo-wire-bench)
  install(TARGETS rondo-bench rondo-attention-bench rondo-wire-bench DESTINATION bin COMPONENT bundle EXCLUDE_FROM_ALL)
  install(FILES attention_peer.py compare.py models.py peers.py DESTINATION bench COMPONENT bundle EXCLUDE_FROM_ALL)
  install(DIRECTORY shapes DESTINATION bench COMPONENT bundle EXCLUDE_FROM_ALL)
endif()
