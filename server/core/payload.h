#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/base/call_once.h"

namespace rondo {

// Host memory that goes back to its owner when the last copy of the pointer is gone.
using Lease = std::shared_ptr<std::byte>;

// The bytes of one append. Until it commits they are in staging memory, for the back end. The first
// thread to read the output then moves it to the heap, so a reply that stays in the cache holds no
// staging memory and the engine thread copies nothing.
class Payload {
 public:
  // `lease` keeps the other two valid.
  Payload(Lease lease, const std::byte* input, std::span<std::byte> output)
      : lease_(std::move(lease)), input_(input), output_(output) {}

  // For an output that the back end writes straight to the client's memory. None of it is kept.
  static std::shared_ptr<Payload> Delivering(Lease lease, const std::byte* input,
                                             std::byte* output) {
    auto payload = std::make_shared<Payload>(std::move(lease), input, std::span(output, 0));
    payload->delivers_ = true;
    return payload;
  }
  bool delivers() const { return delivers_; }

  // To be followed only before the commit.
  const std::byte* staged_input() const { return input_; }
  std::byte* staged_output() const { return output_.data(); }

  // Only after the commit, on any thread. Whoever is told of a commit must call it.
  const std::string& ReadOutput() {
    absl::call_once(unstaged_, [this] {
      saved_.assign(reinterpret_cast<const char*>(output_.data()), output_.size());
      lease_.reset();
    });
    return saved_;
  }

  size_t output_bytes() const { return output_.size(); }

 private:
  Lease lease_;
  const std::byte* const input_;
  const std::span<std::byte> output_;
  bool delivers_ = false;
  absl::once_flag unstaged_;  // The standard one makes a system call each time.
  std::string saved_;
};

}  // namespace rondo
