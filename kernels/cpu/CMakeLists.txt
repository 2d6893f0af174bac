add_library(
  rondo_kernels_cpu STATIC
  attention.cc
  low_rank.cc
  packed_matrix.cc
  packed_tokens.cc
  panel_product.cc
  product.cc
  range_check.cc
  readout.cc
  recurrent.cc
  routing.cc
  selective_scan.cc
  stages.cc
  vectors.cc)
target_link_libraries(rondo_kernels_cpu PUBLIC rondo_kernels PRIVATE hwy::hwy)

# Replay must round exactly as the step did, so the compiler may not fuse operations of its own.
target_compile_options(rondo_kernels_cpu PRIVATE -ffp-contract=off)

# These add nothing to fp32 arithmetic over the targets next below them, and cost compile time.
# The product also needs to know the size of a vector as it is compiled, which SVE does not tell.
target_compile_definitions(
  rondo_kernels_cpu
  PRIVATE "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE)")
