add_library(rondo_kernels STATIC dtype.cc operator.cc slot.cc)
target_link_libraries(rondo_kernels PRIVATE hwy::hwy)
