add_library(rondo_net STATIC listener.cc anonymous_connections.cc)
target_link_libraries(rondo_net PUBLIC rondo_base absl::flat_hash_map)
