#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"
#include "server/core/batching/batcher.h"
#include "server/core/context.h"
#include "server/core/sessions/queues.h"
#include "server/core/state/mover.h"

namespace rondo {

// Keeps the back end's lanes: turns batches into jobs, and ended jobs into commits.
class Dispatcher {
 public:
  // The staging memory that it needs for the tokens that jobs sample.
  static int64_t SampleBytes(const Limits& limits) {
    return limits.lanes * limits.max_batch_sessions * kStagingAlignment;
  }

  Dispatcher(Context& context, Batcher& batcher, Mover& mover, Queues& queues,
             std::span<std::byte> samples);

  // As in Scheduler. Finish requires that a failure is already in the context.
  std::optional<Job> Start(int lane);
  void Finish(int lane, const JobTimes& times);
  bool lane_busy(int lane) const { return lanes_[lane].has_value(); }

 private:
  // Lets a session go if it should not run after all.
  bool Excuse(Session& session);
  Job MakeJob(int lane);
  TokenRun MakeRun(Session& session, std::byte* sample) const;
  StateTransfer MakeTransfer(Session& session) const;
  void FinishWork(Session& session, const JobTimes& times, const std::byte* sample);
  void FinishRun(Session& session, QueuedAppend& append, const JobTimes& times);
  std::byte* SampleOf(int lane, size_t run) const;

  Context& context_;
  Batcher& batcher_;
  Mover& mover_;
  Queues& queues_;
  const std::span<std::byte> samples_;
  std::vector<std::optional<Batch>> lanes_;
};

}  // namespace rondo
