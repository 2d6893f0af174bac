# Builds xgrammar from the source in XGRAMMAR_SOURCE. tools/toolchain.sh installs it into the
# toolchain once, for every build to link. xgrammar's own recipe has no way to route its log, and
# takes several times as long, since it optimises every file fully.
cmake_minimum_required(VERSION 3.28)
project(xgrammar LANGUAGES CXX)

set(cpp ${XGRAMMAR_SOURCE}/cpp)

# xgrammar lets a string that has a minLength or a maxLength hold a tab or another raw control
# character, which no JSON parser takes.
file(READ ${cpp}/json_schema_converter.cc converter)
string(REPLACE [[AddCharacterClass({{'"', '"'}, {'\\', '\\'}, {'\r', '\r'}, {'\n', '\n'}}, true)]]
               [[AddCharacterClass({{0, 0x1f}, {'"', '"'}, {'\\', '\\'}}, true)]] converter "${converter}")
file(WRITE ${cpp}/json_schema_converter.cc "${converter}")

file(GLOB sources ${cpp}/*.cc ${cpp}/converter_ext/*.cc ${cpp}/support/*.cc)
# What runs for each token of the vocabulary. The rest runs once for each grammar.
set(hot ${cpp}/earley_parser.cc ${cpp}/grammar_compiler.cc ${cpp}/grammar_matcher.cc)
set(warm ${cpp}/compiled_grammar.cc ${cpp}/fsm.cc ${cpp}/tokenizer_info.cc)
set_source_files_properties(${hot} PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(${warm} PROPERTIES COMPILE_OPTIONS -O1)

add_library(xgrammar STATIC ${sources})
target_compile_features(xgrammar PRIVATE cxx_std_17)
target_compile_options(xgrammar PRIVATE -Og -w)
target_compile_definitions(
  xgrammar PRIVATE NDEBUG XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0
                   XGRAMMAR_LOG_CUSTOMIZE=1)
set(dlpack ${XGRAMMAR_SOURCE}/3rdparty/dlpack/include)
target_include_directories(xgrammar PRIVATE ${XGRAMMAR_SOURCE}/include ${dlpack}
                                            ${XGRAMMAR_SOURCE}/3rdparty/picojson)
set_target_properties(xgrammar PROPERTIES POSITION_INDEPENDENT_CODE ON)

install(TARGETS xgrammar DESTINATION lib)
install(DIRECTORY ${XGRAMMAR_SOURCE}/include/xgrammar ${dlpack}/dlpack DESTINATION include)
