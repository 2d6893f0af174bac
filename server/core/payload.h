#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/base/call_once.h"
#include "server/backend/staging.h"

namespace rondo {

// The bytes of one append. Until it commits they are in staging memory, for the back end. The first
// thread to read the output then moves it to the heap, so a reply that stays in the cache holds no
// staging memory and the engine thread copies nothing.
class Payload {
 public:
  // `lease` keeps `input` and `output` valid.
  Payload(Lease lease, const std::byte* input, std::span<std::byte> output)
      : lease_(std::move(lease)), input_(input), output_(output) {}

  // For an output that the back end writes straight into the client's shared memory. The payload
  // keeps only `place`, a non-zero hash of that address, so a retry can tell whether it names the
  // same memory.
  static std::shared_ptr<Payload> Delivering(Lease lease, const std::byte* input, std::byte* output,
                                             uint64_t place) {
    auto payload = std::make_shared<Payload>(std::move(lease), input, std::span(output, 0));
    payload->place_ = place;
    return payload;
  }
  bool delivers() const { return place_ != 0; }
  uint64_t place() const { return place_; }

  // These pointers are valid only until the commit.
  const std::byte* staged_input() const { return input_; }
  std::byte* staged_output() const { return output_.data(); }

  // Only after the commit, on any thread. Whoever is told of a commit must call it, since that
  // frees the staging memory.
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
  uint64_t place_ = 0;
  absl::once_flag unstaged_;  // std::call_once makes a system call for each flag.
  std::string saved_;
};

}  // namespace rondo
