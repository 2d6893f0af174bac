# Language levels, warnings and sanitizers for every target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})

# The prebuilt Abseil and Protobuf change their layout without NDEBUG, whatever our build type.
add_compile_definitions(NDEBUG RONDO_VERSION="${PROJECT_VERSION}")

add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror;-Wno-missing-field-initializers>")

if(RONDO_SANITIZER STREQUAL "address")
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  # With these checks GCC cannot evaluate Abseil's constant expressions.
  list(APPEND sanitize -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
elseif(RONDO_SANITIZER STREQUAL "thread")
  set(sanitize -fsanitize=thread -Wno-tsan) # Highway's thread pool has fences.
elseif(RONDO_SANITIZER)
  message(FATAL_ERROR "RONDO_SANITIZER must be address or thread, not ${RONDO_SANITIZER}")
endif()
if(RONDO_SANITIZER)
  if(RONDO_CUDA)
    message(FATAL_ERROR "RONDO_SANITIZER needs -DRONDO_CUDA=OFF")
  endif()
  # NDEBUG_SANITIZER keeps Abseil's hash tables compatible with the prebuilt library.
  add_compile_definitions(NDEBUG_SANITIZER)
  # Instrumented code makes GCC warn of overflows that cannot happen.
  add_compile_options(-Wno-error ${sanitize} -O1 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitize})
endif()

if(RONDO_CUDA)
  # Machine code for Ampere and Hopper, and PTX from which the driver compiles for later GPUs.
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real CACHE STRING "GPUs that the portable kernels run on")
  if(NOT CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90")
    # On Hopper kernels overlap, and code for an older GPU cannot wait for the kernel ahead.
    message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES must include 90")
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  add_compile_definitions(RONDO_WITH_CUDA)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--Werror=all-warnings>")
endif()
