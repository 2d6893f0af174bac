add_library(rondo_backend STATIC journal_planner.cc program.cc state_layout.cc)
target_link_libraries(rondo_backend PUBLIC rondo_kernels absl::btree absl::flat_hash_map absl::statusor absl::time)

add_subdirectory(cpu)
if(RONDO_CUDA)
  add_subdirectory(cuda)
endif()
