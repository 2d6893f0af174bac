#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace rondo {

// Totals over the messages of appends in progress, for load shedding. Thread-safe.
struct Backlog {
  // One message's part of a total, which it gives back at the latest when it is destroyed.
  class Part {
   public:
    explicit Part(std::atomic<int64_t>& total) : total_(total) {}
    Part(const Part&) = delete;
    Part& operator=(const Part&) = delete;
    ~Part() { Set(0); }

    // Returns the new total.
    int64_t Set(int64_t amount) { return total_ += amount - std::exchange(amount_, amount); }

   private:
    std::atomic<int64_t>& total_;
    int64_t amount_ = 0;
  };

  // Whether to refuse a message without passing it to the engine. A refusal takes half as much of
  // the engine's thread as a commit, so under overload it would do little else. But only the engine
  // can recognise a retry and give a position, so it sees every message as long as it keeps up.
  bool MustShed(int64_t max_queued_appends) const {
    return unseen_messages > 0 && unanswered_appends >= max_queued_appends;
  }

  std::atomic<int64_t> messages = 0;            // Until their responses have been written.
  std::atomic<int64_t> unseen_messages = 0;     // Until the engine takes them.
  std::atomic<int64_t> unanswered_appends = 0;  // Until it has answered their whole message.
  std::atomic<int64_t> unsent_bytes = 0;        // Of outputs, until they have been written.
};

}  // namespace rondo
