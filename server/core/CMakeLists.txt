find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(
  rondo_core STATIC
  batching/batcher.cc
  batching/dispatcher.cc
  directory/ownership.cc
  directory/session_table.cc
  directory/tombstones.cc
  limits.cc
  record.cc
  refusal.cc
  scheduler.cc
  sessions/admission.cc
  sessions/checks.cc
  sessions/generator.cc
  sessions/queues.cc
  sessions/reply_cache.cc
  sessions/session.cc
  sessions/work.cc
  state/archive.cc
  state/mover.cc
  state/placement.cc
  state/range_allocator.cc
  state/tiering.cc)
target_link_libraries(
  rondo_core
  PUBLIC rondo_backend absl::any_invocable absl::base absl::btree absl::flat_hash_map absl::flat_hash_set
         absl::fixed_array absl::inlined_vector absl::node_hash_map absl::strings
  PRIVATE ${XXHASH_LIBRARY})
