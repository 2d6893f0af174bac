#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"
#include "server/core/scheduling/batcher.h"
#include "server/core/scheduling/queues.h"
#include "server/core/sessions/context.h"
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
  // Each returns true if it has called off what the session was lined up for.
  bool CancelMove(Session& session);
  bool CancelWork(Session& session);

  Job MakeJob(int lane);
  ForkJob MakeFork(Session& parent) const;
  void AddRun(Session& session, std::byte* sample, BatchJob& job) const;
  void AddTransfer(Session& session, std::vector<StateTransfer>& states,
                   std::vector<PageTransfer>& pages) const;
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
