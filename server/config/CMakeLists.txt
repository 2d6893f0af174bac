add_library(rondo_config STATIC capacity.cc checkpoint_flags.cc config.cc config_file.cc
                                identities.cc key_reader.cc operator_config.cc weight_budget.cc)
target_link_libraries(
  rondo_config
  PUBLIC rondo_model
  PRIVATE rondo_server_proto absl::status_macros utf8_range::utf8_validity)
