// Not in test_main.cc, so that a program with its own main function can link these.
#include "tests/support/test_main.h"

namespace rondo::test {

std::filesystem::path BinaryFolder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

std::filesystem::path DataFolder() { return BinaryFolder().parent_path() / "data"; }

}  // namespace rondo::test
