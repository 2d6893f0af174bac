find_library(XXHASH_LIBRARY xxhash REQUIRED)
add_executable(rondo append.cc bench.cc bookmark.cc commands.cc generation_bench.cc interrupt.cc
                     main.cc random_inputs.cc remote.cc tally.cc terminal.cc)
target_link_libraries(rondo PRIVATE rondo_client rondo_safetensors absl::status_macros
                                    absl::str_format absl::strings CLI11::CLI11
                                    utf8_range::utf8_validity ${XXHASH_LIBRARY})
# Flags are parsed once, and optimising CLI11 would double the command's build time.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
