#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "absl/time/time.h"
#include "server/base/periodic.h"

namespace rondo {

struct Call;

// Cancels calls whose clients have stopped reading, which frees the replies that wait for them. One
// thread looks at all of them now and then, since an alarm for each write would slow every decode
// step. Thread-safe.
class WriteWatchdog {
 public:
  // One call's writes. It must be destroyed by the end of its reactor's OnDone.
  class Watch {
   public:
    explicit Watch(const Call& call);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    void WriteStarted();
    void WriteEnded() { due_ = kNever; }

   private:
    friend class WriteWatchdog;
    static constexpr int64_t kNever = INT64_MAX;

    const Call& call_;
    WriteWatchdog& watchdog_;
    std::atomic<int64_t> due_ = kNever;  // In milliseconds of MonotonicNow.
  };

  explicit WriteWatchdog(absl::Duration limit);

 private:
  void CancelOverdue();

  const absl::Duration limit_;
  std::mutex mutex_;
  absl::flat_hash_set<Watch*> watches_;
  Periodic thread_;
};

}  // namespace rondo
