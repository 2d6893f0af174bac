add_library(
  rondo_core STATIC
  cache/cache_entries.cc
  cache/prefix_cache.cc
  cache/prefix_tree.cc
  directory/directory.cc
  directory/session_table.cc
  record.cc
  scheduler.cc
  scheduling/admit_sessions.cc
  scheduling/admit_tokens.cc
  scheduling/batcher.cc
  scheduling/checks.cc
  scheduling/dispatcher.cc
  scheduling/ownership.cc
  scheduling/queues.cc
  scheduling/queues_failure.cc
  scheduling/queues_generation.cc
  sessions/draw_rules.cc
  sessions/generator.cc
  sessions/prompt_lookup.cc
  sessions/reply_cache.cc
  sessions/session.cc
  sessions/speculation.cc
  sessions/work.cc
  state/device_pool.cc
  state/eviction.cc
  state/mover.cc
  state/offload_space.cc
  state/placement.cc
  state/session_files.cc
  state/sessionless_budget.cc
  state/state_store.cc)
target_link_libraries(
  rondo_core
  PUBLIC rondo_backend rondo_text absl::any_invocable absl::base absl::btree absl::flat_hash_map absl::flat_hash_set
         absl::fixed_array absl::function_ref absl::inlined_vector absl::node_hash_map absl::status
         absl::strings)
