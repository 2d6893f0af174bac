find_library(OPENBLAS_LIBRARY openblas REQUIRED)

add_library(rondo_kernels_cpu STATIC attention.cc product.cc range_check.cc readout.cc recurrent.cc
                                     stages.cc vectors.cc)
target_link_libraries(rondo_kernels_cpu PUBLIC rondo_kernels PRIVATE hwy::hwy ${OPENBLAS_LIBRARY})

# Replay must round exactly as the step did, so the compiler may not fuse operations of its own.
target_compile_options(rondo_kernels_cpu PRIVATE -ffp-contract=off)

# These add nothing to fp32 arithmetic over the targets next below them, and cost compile time.
target_compile_definitions(
  rondo_kernels_cpu
  PRIVATE "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR)")
