add_library(rondo_text STATIC stop_strings.cc token_table.cc utf8_masks.cc)
target_link_libraries(
  rondo_text
  PUBLIC absl::statusor
  PRIVATE absl::strings RapidJSON)

# Apart, so that the scheduler, which knows only grammar.h, does not link xgrammar.
find_library(XGRAMMAR_LIBRARY xgrammar REQUIRED)
add_library(rondo_grammar STATIC grammar/compiler.cc grammar/helper.cc grammar/helper_process.cc
                                 grammar/matcher.cc grammar/schema_keywords.cc)
target_link_libraries(
  rondo_grammar
  PUBLIC rondo_text absl::any_invocable absl::flat_hash_map
  PRIVATE ${XGRAMMAR_LIBRARY} absl::status_macros absl::str_format absl::strings RapidJSON
          Threads::Threads)
