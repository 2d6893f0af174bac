// The command's output. Text from a user, a file or a server never drives the terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace rondo::command {

// Gives C escapes to control characters, U+0080 to U+009F included, and to bytes that are not
// UTF-8.
std::string Printable(std::string_view text);

// Writes one line to standard output.
template <typename... Args>
void PrintLine(const absl::FormatSpec<Args...>& format, const Args&... args) {
  absl::PrintF("%s\n", Printable(absl::StrFormat(format, args...)));
}

// Writes one line to standard error.
template <typename... Args>
void Tell(const absl::FormatSpec<Args...>& format, const Args&... args) {
  absl::FPrintF(stderr, "rondo: %s\n", Printable(absl::StrFormat(format, args...)));
}

// Counts tokens in place on standard error, if that is a terminal.
class ProgressLine {
 public:
  explicit ProgressLine(int64_t total) : total_(total) {}

  void Show(int64_t done);

  // Must come before any other output.
  void Erase();

 private:
  const int64_t total_;
  int64_t shown_permille_ = -1;  // Negative while nothing is shown.
};

}  // namespace rondo::command
