add_library(rondo_metrics STATIC metrics.cc metrics_server.cc)
target_link_libraries(rondo_metrics PUBLIC rondo_config rondo_engine rondo_net prometheus-cpp::core)
