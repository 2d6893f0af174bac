cmake_minimum_required(VERSION 3.28)
project(rondo VERSION 0.1.0 LANGUAGES C CXX)

option(RONDO_CUDA "Build the CUDA kernels and back end" ON)
option(RONDO_TESTS "Build the tests and benchmarks" ON)
option(RONDO_UNITY "Compile each target as one file: quicker from cold, slower after an edit" ON)
set(RONDO_SANITIZER "" CACHE STRING "Empty, address (with undefined behaviour) or thread")

include(cmake/compiler.cmake)

find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(RapidJSON CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(Threads REQUIRED)
if(RONDO_CUDA)
  find_package(CUDAToolkit REQUIRED)
  find_package(NvidiaCutlass CONFIG REQUIRED)
endif()

add_subdirectory(proto)
add_subdirectory(safetensors)
add_subdirectory(kernels)

# From here on, nearly all of the compiler's time goes on the same few libraries' headers. So a
# target's sources are compiled together, and their file-local names must differ.
set(CMAKE_UNITY_BUILD ${RONDO_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
add_subdirectory(server)
add_subdirectory(client)

if(RONDO_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
