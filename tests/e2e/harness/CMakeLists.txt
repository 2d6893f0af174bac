add_library(rondo_e2e_harness STATIC authority.cc checked_session.cc config_file.cc process.cc
                                     shared_server.cc test_server.cc)
target_link_libraries(rondo_e2e_harness PUBLIC rondo_client rondo_safetensors rondo_test_main
                                               rondo_test_support rondo_random_checkpoint
                                               absl::strings OpenSSL::Crypto)
target_link_libraries(rondo_e2e_harness PRIVATE rondo_server_proto)
# These tests spend their time in the server and the reference. Optimising them only slows the build.
target_compile_options(rondo_e2e_harness PUBLIC -O0)
