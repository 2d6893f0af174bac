# The whole toolchain: compilers, libraries and linters. `./dev` installs it into .toolchain/.
name: rondo
channels:
  - conda-forge
dependencies:
  # Build
  - cmake=4.4
  - ninja=1.13
  - gxx=14
  - patchelf=0.19
  - zstd=1.5
  - cuda-version=13.0
  - cuda-nvcc=13.0
  - cutlass=4.3
  - libcublas-dev=13.1
  # Libraries
  - cli11=2.7
  - gperftools=2.18
  - libabseil=20260526
  - libgrpc=1.83
  - libhiredis=1.3
  - libhwy=1.4
  - libprotobuf=7.35
  - prometheus-cpp=1.3
  - rapidjson=1.1
  - spdlog=1.17
  - xxhash=0.8
  # Tests
  - gmock=1.17
  - gtest=1.17
  # Linters. clang-tidy needs clang's own headers, and cuRAND's to parse CUDA.
  - buf=1.66
  - clang-22=22.1
  - clang-tools=22.1
  - libcurand-dev=10.4
  - mypy=2.3
  - python=3.11
  - ruff=0.16
  - shellcheck=0.11
