#include <filesystem>
#include <fstream>
#include <string>

#include "tests/fuzz/fuzzer.h"

// libFuzzer calls this first. If its last argument is a corpus folder, the seeds go there.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  for (int index = 0; const std::string& seed : rondo::fuzz::Seeds()) {
    std::ofstream(corpus / ("seed-" + std::to_string(index++))) << seed;
  }
  return 0;
}
