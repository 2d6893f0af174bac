add_library(rondo_backend STATIC journal_planner.cc model_plan.cc program.cc result_probes.cc
                                 staging.cc state_layout.cc window_plan.cc)
target_link_libraries(rondo_backend PUBLIC rondo_base rondo_kernels absl::flat_hash_map)

add_subdirectory(cpu)
if(RONDO_CUDA)
  add_subdirectory(cuda)
endif()
