add_library(rondo_engine STATIC engine.cc staging.cc)
target_link_libraries(rondo_engine PUBLIC rondo_core Threads::Threads)
