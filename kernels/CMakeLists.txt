add_library(rondo_kernels STATIC dtype.cc matrix.cc network.cc operator.cc operator_view.cc slot.cc)
target_link_libraries(rondo_kernels PRIVATE hwy::hwy)

add_subdirectory(reference)
add_subdirectory(cpu)
if(RONDO_CUDA)
  add_subdirectory(cuda)
endif()
