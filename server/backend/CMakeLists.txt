add_library(rondo_backend INTERFACE)
target_link_libraries(rondo_backend INTERFACE rondo_kernels absl::statusor absl::time)
