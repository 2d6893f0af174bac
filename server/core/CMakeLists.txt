find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(
  rondo_core STATIC
  admission.cc
  archive.cc
  batcher.cc
  checks.cc
  custody.cc
  dispatcher.cc
  limits.cc
  mover.cc
  placement.cc
  queues.cc
  range_allocator.cc
  record.cc
  refusal.cc
  reply_cache.cc
  scheduler.cc
  session.cc
  session_table.cc
  stream.cc
  tiering.cc
  tombstones.cc
  work.cc)
target_link_libraries(
  rondo_core
  PUBLIC rondo_backend absl::any_invocable absl::base absl::btree absl::flat_hash_map absl::flat_hash_set
         absl::fixed_array absl::inlined_vector absl::node_hash_map absl::strings
  PRIVATE ${XXHASH_LIBRARY})
