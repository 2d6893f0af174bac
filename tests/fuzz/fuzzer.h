// What each fuzzer defines. Linked with mutation_test.cc it is a short seeded test; linked with
// libFuzzer it runs for as long as you like: see run.sh.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <source_location>
#include <string>
#include <vector>

// Aborts if the input shows a fault. Returns 0.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace rondo::fuzz {

// Valid inputs to start from.
std::vector<std::string> Seeds();

// How many inputs the parser has accepted, which shows that a run got past its first checks.
inline int64_t accepted = 0;

inline void Require(bool condition, std::source_location at = std::source_location::current()) {
  if (condition) return;
  std::fprintf(stderr, "%s:%u: the requirement does not hold\n", at.file_name(), at.line());
  std::abort();
}

}  // namespace rondo::fuzz
