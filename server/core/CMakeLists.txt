add_library(
  rondo_core STATIC
  admission.cc
  batcher.cc
  range_allocator.cc
  refusal.cc
  reply_cache.cc
  scheduler.cc
  session.cc
  session_table.cc
  tombstones.cc)
target_link_libraries(
  rondo_core PUBLIC rondo_backend absl::any_invocable absl::btree absl::flat_hash_map
                    absl::inlined_vector absl::strings)
