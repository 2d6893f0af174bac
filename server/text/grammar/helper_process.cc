#include "server/text/grammar/helper_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <fstream>
#include <system_error>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace rondo {
namespace {

// A compilation is too long once it has had this much both of the clock and of the processors, so
// that a busy machine refuses no grammar that an idle one takes.
constexpr std::chrono::seconds kMaxCompileTime{5};
constexpr std::chrono::seconds kMaxStarvedTime{60};
constexpr int64_t kMaxHelperBytes = 1 << 30;
constexpr uint32_t kMaxCompiledBytes = 64 << 20;
constexpr int kWatchPeriodMs = 10;

absl::Status CannotStart(int error) {
  return absl::UnavailableError(absl::StrCat("the process that compiles grammars cannot start: ",
                                             std::generic_category().message(error)));
}

std::string PackVocabulary(const TokenTable& tokens) {
  std::string packed;
  for (const std::string& bytes : tokens.bytes()) {
    const auto size = static_cast<uint32_t>(bytes.size());
    packed.append(reinterpret_cast<const char*>(&size), sizeof(size)).append(bytes);
  }
  return packed;
}

// xgrammar's messages quote the grammar, perhaps all of it or half of a character.
std::string Printable(std::string_view message) {
  constexpr size_t kMaxBytes = 400;
  std::string text(absl::StripAsciiWhitespace(message).substr(0, kMaxBytes));
  std::ranges::replace_if(text, absl::ascii_isspace, ' ');
  std::ranges::replace_if(text, [](char c) { return !absl::ascii_isprint(c); }, '?');
  return text;
}

}  // namespace

absl::StatusOr<std::string> HelperProcess::Compile(const TokenTable& tokens,
                                                   const GrammarSource& source) {
  // An idle helper has nothing to say, so one that can be read from has died.
  if (pollfd idle{.fd = socket_, .events = POLLIN}; poll(&idle, 1, 0) > 0) Kill();
  if (pid_ == 0) {
    ABSL_RETURN_IF_ERROR(Start());
  }

  auto reply = Exchange(tokens, source);
  // The next grammar must not be charged for what this one has left behind.
  if (!reply.ok() || MemoryBytes() > kMaxHelperBytes / 2) Kill();
  ABSL_RETURN_IF_ERROR(reply.status());
  if (reply->first == FrameType::kCompiled) return std::move(reply->second);
  return absl::InvalidArgumentError(Printable(reply->second));
}

absl::Status HelperProcess::Start() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return CannotStart(errno);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  // In a group of its own, so that a terminal's Ctrl-C is for the server to handle.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  std::string name = "rondo-grammar";
  std::string flag(kGrammarHelperFlag);
  char* const arguments[] = {name.data(), flag.data(), nullptr};
  pid_t pid = 0;
  const int error = posix_spawn(&pid, "/proc/self/exe", &files, &attributes, arguments, environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  close(ends[1]);
  if (error != 0) {
    close(ends[0]);
    return CannotStart(error);
  }
  pid_ = pid;
  socket_ = ends[0];
  return absl::OkStatus();
}

void HelperProcess::Kill() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) continue;
  close(std::exchange(socket_, -1));
  pid_ = 0;
  vocabulary_ = nullptr;
}

absl::StatusOr<std::pair<FrameType, std::string>> HelperProcess::Exchange(
    const TokenTable& tokens, const GrammarSource& source) {
  start_ = std::chrono::steady_clock::now();
  start_cpu_time_ = CpuTime();
  if (std::exchange(vocabulary_, &tokens) != &tokens) {
    ABSL_RETURN_IF_ERROR(Send(FrameType::kVocabulary, PackVocabulary(tokens)));
  }
  ABSL_RETURN_IF_ERROR(Send(FrameType::kSource, static_cast<char>(source.kind) + source.text));

  FrameHeader header{};
  ABSL_RETURN_IF_ERROR(Transfer(POLLIN, std::as_writable_bytes(std::span(&header, 1))));
  if (header.bytes > kMaxCompiledBytes) {
    return absl::OutOfRangeError(
        absl::StrCat("it compiles to more than ", kMaxCompiledBytes, " bytes"));
  }
  std::string bytes(header.bytes, '\0');
  ABSL_RETURN_IF_ERROR(Transfer(POLLIN, std::as_writable_bytes(std::span(bytes))));
  return std::pair(header.type, std::move(bytes));
}

absl::Status HelperProcess::Send(FrameType type, const std::string& bytes) {
  const FrameHeader header{type, static_cast<uint32_t>(bytes.size())};
  std::string frame = std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + bytes;
  return Transfer(POLLOUT, std::as_writable_bytes(std::span(frame)));
}

absl::Status HelperProcess::Transfer(int16_t event, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    if (pollfd ready{.fd = socket_, .events = event}; poll(&ready, 1, kWatchPeriodMs) <= 0) {
      ABSL_RETURN_IF_ERROR(CheckLimits());
      continue;
    }
    const ssize_t moved =
        event == POLLIN ? recv(socket_, bytes.data(), bytes.size(), MSG_DONTWAIT)
                        : send(socket_, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (moved > 0) {
      bytes = bytes.subspan(moved);
    } else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) {
      return absl::AbortedError("the compiler crashed on it, as very deep nesting can make it");
    }
  }
  return absl::OkStatus();
}

absl::Status HelperProcess::CheckLimits() const {
  if (stop_.stop_requested()) return absl::UnavailableError("the server is stopping");
  const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start_;
  if (std::min(elapsed, CpuTime() - start_cpu_time_) > kMaxCompileTime) {
    return absl::OutOfRangeError(
        absl::StrCat("it takes more than ", kMaxCompileTime.count(), " s to compile"));
  }
  if (MemoryBytes() > kMaxHelperBytes) {
    return absl::OutOfRangeError(
        absl::StrCat("it takes more than ", kMaxHelperBytes, " bytes of memory to compile"));
  }
  if (elapsed < kMaxStarvedTime) return absl::OkStatus();
  return absl::UnavailableError("the server's processors are too busy to compile it");
}

std::chrono::nanoseconds HelperProcess::CpuTime() const {
  clockid_t clock{};
  timespec time{};
  if (clock_getcpuclockid(pid_, &clock) == 0) clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// Measured from outside, since a limit on address space would also count the libraries' mappings.
int64_t HelperProcess::MemoryBytes() const {
  int64_t mapped = 0;
  int64_t resident = 0;
  int64_t from_files = 0;
  std::ifstream(absl::StrCat("/proc/", pid_, "/statm")) >> mapped >> resident >> from_files;
  return (resident - from_files) * sysconf(_SC_PAGESIZE);
}

}  // namespace rondo
