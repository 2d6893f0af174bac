// Runs the project's programs as a user would. What cannot be set up throws, which fails the test.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "tests/e2e/harness/temporary_folder.h"
#include "tests/support/eventually.h"

namespace rondo::test {

struct Exit {
  int code;  // 128 + N after signal N.
  std::string out;
  std::string err;
};

// A program of BinaryFolder(). It is killed with this object, or with the thread that started it.
class Process {
 public:
  // `environment` holds NAME=VALUE entries that add to this process's own.
  Process(const std::string& program, std::vector<std::string> arguments,
          std::vector<std::string> environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  bool Running();
  void Signal(int signal);
  Exit Wait();

  // Standard error so far.
  std::string err() const { return ReadFile(folder_ / "err"); }

 private:
  TemporaryFolder folder_;
  pid_t id_;
  std::optional<int> code_;
};

}  // namespace rondo::test
