# Read by find_package(rondo). Defines rondo::client, a static library that needs no CUDA.
include(CMakeFindDependencyMacro)
find_dependency(absl CONFIG)
find_dependency(hwy CONFIG)
find_dependency(OpenSSL COMPONENTS Crypto)
find_dependency(Protobuf CONFIG)
find_dependency(gRPC CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/rondo-targets.cmake)
