# wgmma exists on Hopper alone, so the chunk scan is built apart, for that chip.
add_library(rondo_kernels_hopper OBJECT chunk/gdn.cu chunk/gla.cu chunk/kda.cu chunk/ssd.cu)
set_target_properties(rondo_kernels_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(rondo_kernels_hopper PRIVATE nvidia::cutlass::cutlass)

add_library(rondo_kernels_cuda STATIC chunk/launch.cc diagonal.cu recurrent.cu)
target_link_libraries(
  rondo_kernels_cuda
  PUBLIC rondo_kernels CUDA::cudart_static
  PRIVATE rondo_kernels_hopper)
