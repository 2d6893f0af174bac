#include "client/command/terminal.h"

#include <unistd.h>

#include <cstddef>
#include <cstdio>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "utf8_validity.h"

namespace rondo::command {
namespace {

// The bytes of the control character that valid UTF-8 starts with, or 0.
size_t ControlBytes(std::string_view text) {
  if (absl::ascii_iscntrl(text[0])) return 1;
  return text[0] == '\xc2' && static_cast<unsigned char>(text[1]) < 0xa0 ? 2 : 0;
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string printable;
  for (size_t valid = 0; !text.empty();) {
    if (valid == 0) valid = utf8_range::SpanStructurallyValid(text);
    const size_t escaped = valid == 0 ? 1 : ControlBytes(text);
    const size_t taken = escaped == 0 ? 1 : escaped;
    if (escaped == 0) {
      printable += text[0];
    } else {
      printable += absl::CEscape(text.substr(0, escaped));
    }
    text.remove_prefix(taken);
    if (valid > 0) valid -= taken;
  }
  return printable;
}

void ProgressLine::Show(int64_t done) {
  if (done >= total_) return;
  const int64_t permille = 1000 * done / total_;
  if (permille == shown_permille_ || isatty(STDERR_FILENO) == 0) return;
  shown_permille_ = permille;
  absl::FPrintF(stderr, "\rrondo: %d of %d tokens (%d%%)", done, total_, permille / 10);
}

void ProgressLine::Erase() {
  if (std::exchange(shown_permille_, -1) >= 0) std::fputs("\r\033[K", stderr);
}

}  // namespace rondo::command
