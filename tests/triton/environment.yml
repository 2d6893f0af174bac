# perf_analyzer's wheel needs glibc 2.38, which is newer than many hosts have.
name: rondo-triton
channels:
  - conda-forge
dependencies:
  - sysroot_linux-64=2.39
