add_library(rondo_engine STATIC disk.cc engine.cc)
target_link_libraries(rondo_engine PUBLIC rondo_core rondo_store Threads::Threads)
