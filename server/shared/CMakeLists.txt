add_library(rondo_shared STATIC region.cc regions.cc)
target_link_libraries(rondo_shared PUBLIC rondo_backend absl::status_macros)
