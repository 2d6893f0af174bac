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
#include "server/core/state/state_store.h"

namespace rondo {

// Tracks the back end's lanes: turns batches into jobs, and ended jobs into commits.
class Dispatcher {
 public:
  // The staging memory that it needs for the tokens that jobs draw.
  static int64_t DrawBytes(const Limits& limits) {
    return limits.lanes * limits.max_batch_sessions * int64_t{sizeof(RunResults)};
  }

  Dispatcher(Context& context, Batcher& batcher, StateStore& store, Queues& queues,
             std::span<std::byte> memory);

  // As in Scheduler. Finish requires that a failure is already in the context.
  std::optional<Job> Start(int lane);
  std::optional<Job> StartAhead(int lane, int after_lane);
  void Finish(int lane, const JobTimes& times);
  bool lane_busy(int lane) const { return lanes_[lane].has_value(); }

 private:
  struct alignas(kStagingAlignment) RunResults {
    ScoredToken draws[kMaxDecodeTokens];
    int32_t head_guesses[kMaxDecodeTokens];
  };

  // Each returns true if it has cancelled the move or the work, which must then leave the batch.
  bool CancelMove(Session& session);
  bool CancelWork(Session& session);

  Job MakeJob(int lane);
  ForkJob MakeFork(Session& parent) const;
  void AddRun(Session& session, RunResults& results, BatchJob& job) const;
  static TokenRun RunAhead(Session& session, const RunResults& previous, RunResults& results);
  void PlanStep(Session& session, RunResults& results, TokenRun& run) const;
  void PlanSlice(Session& session, TokenRun& run, BatchJob& job) const;
  void AddTransfer(Session& session, std::vector<StateTransfer>& states,
                   std::vector<PageTransfer>& pages) const;
  void FinishWork(Session& session, const JobTimes& times, const RunResults& results);
  void FinishRun(Session& session, const JobTimes& times, const RunResults& results);
  RunResults& ResultsOf(int lane, size_t run) const;

  Context& context_;
  Batcher& batcher_;
  Mover& mover_;
  PrefixCache& cache_;
  Queues& queues_;
  RunResults* const results_;
  std::vector<std::optional<Batch>> lanes_;
};

}  // namespace rondo
