add_library(rondo_config STATIC capacity.cc config.cc identities.cc key_reader.cc
                                operator_config.cc)
target_link_libraries(
  rondo_config
  PUBLIC rondo_core rondo_model
  PRIVATE rondo_server_proto utf8_range::utf8_validity)
