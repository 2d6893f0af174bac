#include "tests/e2e/harness/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <stdexcept>
#include <system_error>

#include "tests/support/test_main.h"

namespace rondo::test {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

}  // namespace

Process::Process(const std::string& program, std::vector<std::string> arguments,
                 std::vector<std::string> environment) {
  arguments.insert(arguments.begin(), BinaryFolder() / program);
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  const std::vector<char*> argv = Pointers(arguments);
  const std::vector<char*> envp = Pointers(environment);
  const std::string out = folder_ / "out";
  const std::string err = folder_ / "err";

  id_ = fork();
  if (id_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (id_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::signal(SIGHUP, SIG_DFL);  // The tests themselves may run under nohup.
    dup2(creat(out.c_str(), S_IRUSR | S_IWUSR), STDOUT_FILENO);
    dup2(creat(err.c_str(), S_IRUSR | S_IWUSR), STDERR_FILENO);
    execve(argv.front(), argv.data(), envp.data());
    _exit(127);
  }
}

Process::~Process() {
  if (!Running()) return;
  kill(id_, SIGKILL);
  waitpid(id_, nullptr, 0);
}

bool Process::Running() {
  if (int status = 0; !code_ && waitpid(id_, &status, WNOHANG) == id_) {
    code_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return !code_;
}

void Process::Signal(int signal) {
  if (Running()) kill(id_, signal);
}

Exit Process::Wait() {
  if (!Eventually([this] { return !Running(); })) {
    throw std::runtime_error("the program did not exit:\n" + err());
  }
  return {.code = *code_, .out = ReadFile(folder_ / "out"), .err = err()};
}

}  // namespace rondo::test
