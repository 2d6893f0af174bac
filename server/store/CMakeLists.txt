find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

add_library(rondo_store STATIC disk_queue.cc session_file.cc snapshot.cc state_folder.cc)
target_link_libraries(
  rondo_store
  PUBLIC rondo_backend rondo_safetensors absl::any_invocable absl::flat_hash_map Threads::Threads
  PRIVATE absl::random_random absl::status_macros absl::strings OpenSSL::Crypto ${XXHASH_LIBRARY})
