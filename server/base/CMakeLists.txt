find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(rondo_base STATIC address.cc checksum.cc range_allocator.cc refusal.cc task_pool.cc)
target_link_libraries(
  rondo_base
  PUBLIC absl::any_invocable absl::btree absl::function_ref absl::random_random absl::statusor
         absl::strings absl::time Threads::Threads
  PRIVATE ${XXHASH_LIBRARY})
