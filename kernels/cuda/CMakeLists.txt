# wgmma exists on Hopper alone, so the kernels that use it are built apart, for that chip.
add_library(
  rondo_kernels_hopper OBJECT
  attention/hopper_bf16.cu
  attention/hopper_fp16.cu
  chunk/chain.cu
  chunk/gdn.cu
  chunk/gla.cu
  chunk/kda.cu
  chunk/mamba3.cu
  chunk/rwkv7.cu
  chunk/ssd.cu
  experts/hopper_bf16.cu
  experts/hopper_fp16.cu
  experts/lone_token.cu
  network/decode_dense.cu
  network/decode_quantized.cu
  wide_product/bf16.cu
  wide_product/fp16.cu)
set_target_properties(rondo_kernels_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(rondo_kernels_hopper PRIVATE nvidia::cutlass::cutlass)

add_library(
  rondo_kernels_cuda STATIC
  attention/append.cu
  attention/decode.cu
  attention/fp32.cu
  attention/latent.cu
  attention/launch.cc
  attention/merge.cu
  attention/prefill.cu
  attention/ring.cu
  chunk/launch.cc
  chunk/split.cc
  diagonal.cu
  experts/combine.cu
  experts/launch.cc
  experts/panels.cc
  experts/portable.cu
  experts/route.cu
  finite.cu
  low_rank.cu
  mamba1.cu
  mamba3.cu
  network/convolve.cu
  network/decode_plan.cc
  network/elementwise.cu
  network/feed.cu
  network/guess.cu
  network/predict.cu
  network/rowwise.cu
  network/transform.cu
  pack.cu
  quantized.cu
  recurrent.cu
  rwkv7.cu
  selective_scan.cu
  transfer.cu
  wide_product/launch.cc)
target_link_libraries(
  rondo_kernels_cuda
  PUBLIC rondo_kernels CUDA::cudart_static
  PRIVATE rondo_kernels_hopper)

# A spilled register would quietly cost these kernels much of their speed.
foreach(target rondo_kernels_hopper rondo_kernels_cuda)
  target_compile_options(
    ${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warning-as-error>")
endforeach()
