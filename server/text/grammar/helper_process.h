#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/text/grammar/helper.h"
#include "server/text/grammar/source.h"
#include "server/text/token_table.h"

namespace rondo {

// The server's end of one helper: see helper.h. It starts the process when it needs one, and kills
// one that passes a limit. One thread uses it, and the process ends with that thread.
class HelperProcess {
 public:
  explicit HelperProcess(std::stop_token stop) : stop_(std::move(stop)) {}
  HelperProcess(const HelperProcess&) = delete;
  HelperProcess& operator=(const HelperProcess&) = delete;
  ~HelperProcess() { Kill(); }

  // Returns the compiled grammar in xgrammar's JSON. It fails with InvalidArgument for a bad
  // grammar, OutOfRange for one that passes a limit, Aborted if the helper died, and Unavailable if
  // the grammar is not to blame.
  absl::StatusOr<std::string> Compile(const TokenTable& tokens, const GrammarSource& source);

 private:
  absl::Status Start();
  void Kill();

  absl::StatusOr<std::pair<FrameType, std::string>> Exchange(const TokenTable& tokens,
                                                             const GrammarSource& source);
  absl::Status Send(FrameType type, const std::string& bytes);
  // Sends or receives all of `bytes`, as `event` is POLLOUT or POLLIN, and watches the limits.
  absl::Status Transfer(int16_t event, std::span<std::byte> bytes);
  absl::Status CheckLimits() const;

  // The resources that the helper process has used.
  std::chrono::nanoseconds CpuTime() const;
  int64_t MemoryBytes() const;

  const std::stop_token stop_;
  pid_t pid_ = 0;  // 0 if there is no process.
  int socket_ = -1;
  const TokenTable* vocabulary_ = nullptr;  // The one last sent to the helper.

  // When the present compilation began.
  std::chrono::steady_clock::time_point start_;
  std::chrono::nanoseconds start_cpu_time_{};
};

}  // namespace rondo
