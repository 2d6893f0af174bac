find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(
  rondo_core STATIC
  directory/directory.cc
  directory/session_table.cc
  limits.cc
  record.cc
  refusal.cc
  scheduler.cc
  scheduling/admit_sessions.cc
  scheduling/admit_tokens.cc
  scheduling/batcher.cc
  scheduling/checks.cc
  scheduling/dispatcher.cc
  scheduling/ownership.cc
  scheduling/queues.cc
  sessions/generator.cc
  sessions/reply_cache.cc
  sessions/session.cc
  sessions/work.cc
  state/device_pool.cc
  state/eviction.cc
  state/mover.cc
  state/offload_space.cc
  state/placement.cc
  state/range_allocator.cc
  state/session_files.cc
  state/state_store.cc)
target_link_libraries(
  rondo_core
  PUBLIC rondo_backend absl::any_invocable absl::base absl::btree absl::flat_hash_map absl::flat_hash_set
         absl::fixed_array absl::function_ref absl::inlined_vector absl::node_hash_map absl::strings
  PRIVATE ${XXHASH_LIBRARY})
