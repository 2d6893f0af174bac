#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "server/base/refusal.h"

namespace rondo {

// Keeps each identity to half of a buffer or a queue that all of them share. It only counts: the
// buffer's own allocator decides whether there is room. Thread-safe.
class FairShare {
 public:
  // What one call or message holds, until Release or its destruction. One thread at a time uses it.
  class Claim {
   public:
    // Without authentication there are no shares, and callers may use the whole buffer.
    Claim(FairShare& buffer, std::string identity)
        : buffer_(buffer), identity_(std::move(identity)) {}
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim() { Release(); }

    // An identity's only claim may pass half, so that whatever fits the buffer can run.
    std::optional<Refusal> Grow(int64_t amount) {
      if (identity_.empty() || amount == 0) return std::nullopt;
      const std::lock_guard lock(buffer_.mutex_);
      int64_t& held = buffer_.held_[identity_];
      if (held > amount_ && held + amount > buffer_.capacity_ / 2) {
        return Refuse(Reason::kOverloaded, "this identity's calls in progress fill its half of ",
                      buffer_.name_, " (", buffer_.capacity_, ")");
      }
      held += amount;
      amount_ += amount;
      return std::nullopt;
    }

    void Release() {
      if (amount_ == 0) return;
      const std::lock_guard lock(buffer_.mutex_);
      const auto held = buffer_.held_.find(identity_);
      held->second -= std::exchange(amount_, 0);
      if (held->second == 0) buffer_.held_.erase(held);
    }

   private:
    FairShare& buffer_;
    const std::string identity_;
    int64_t amount_ = 0;
  };

  // `name` is the config's key for `capacity`.
  FairShare(std::string_view name, int64_t capacity) : name_(name), capacity_(capacity) {}

 private:
  const std::string_view name_;
  const int64_t capacity_;
  std::mutex mutex_;
  absl::flat_hash_map<std::string, int64_t> held_;  // By identity.
};

}  // namespace rondo
