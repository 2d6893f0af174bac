// The owner of every session's state: its room, its moves between tiers, and its file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/core/cache/prefix_cache.h"
#include "server/core/disk_job.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/session_list.h"
#include "server/core/state/mover.h"
#include "server/core/state/placement.h"
#include "server/core/state/session_files.h"
#include "server/core/state/sessionless_budget.h"

namespace rondo {

// A session's room follows its work:
//
//   Reserve, then for each piece of work: Acquire, [Commit,] Release. At the end, Free.
//
// Acquire waits its turn when the device is full, and the store evicts other sessions for it:
//
//   - The longest idle go first, and those that only wait for room count as idle.
//   - If none is idle, a busy one makes way once it has had kTimeSlice on the device.
//   - A spare slot that a restore has taken is made up for at once, ahead of the next need. So
//     evictions overlap restores. A model that evicts for this also displaces other models'
//     sessions that have been idle for longer than its own, so the pool follows the load.
//   - The longest idle sessions in the host tier go on to the disk, to keep an eighth of it free.
//   - Work that needs more pages than any eviction could free is refused.
//
// A generation without a session first waits for SessionlessBudget. A new session may first wait
// for the prefix cache to give up entries that are in use, and its first prefill for another with
// the same prefix to fill the cache.
class StateStore {
 public:
  static constexpr absl::Duration kTimeSlice = absl::Milliseconds(100);

  // Work that the store cannot serve.
  struct Failure {
    enum class Scope {
      kFrontWork,
      kAllWork,
      kSave,     // The front work, if it is a save.
      kSession,  // Its state is lost.
    };

    Session* session;
    Scope scope;
    Refusal refusal;
  };

  // The staging memory that it needs, for the host tier, the cache and the disk's lanes.
  static int64_t MemoryBytes(std::span<const ModelPlan> models, const Limits& limits,
                             bool has_disk);

  StateStore(Context& context, std::span<std::byte> memory, bool has_disk);

  // Room for a new session's slot, in the highest tier that has any. Give it to Add. If the only
  // room is in cache entries that are in use, the allocation has none, and Add puts the session in
  // Context::awaiting_cache. Call both again for it later.
  std::optional<Allocation> Reserve(int model);
  Refusal NoRoom(std::string_view purpose) const;
  void Add(Session& session, Allocation allocation);
  // These two admit and add a generation without a session, which reserves no offload space.
  std::optional<Refusal> CheckSessionless(const SessionKey& key) const {
    return calls_.CheckWaitingLimit(key.owner);
  }
  static void AddSessionless(Session& call);
  // Adds a session that was found in the state folder.
  void AddSaved(Session& session, int64_t reusable_pages);

  // Call whenever a live session that is not running has changed, with what its front work needs,
  // if anything. Returns whether it has that room and may run. If not, it is marked dirty once it
  // has. `may_evict` is false if the work is already queued for a lane.
  bool Acquire(Session& session, std::optional<Demand> demand, bool may_evict);
  // Acquire for a step that is to run ahead, after which a running session will have `tokens`. It
  // never waits, and fails if a save or a session that lacks room needs this one to pause.
  bool AcquireAhead(Session& session, int64_t tokens);
  // The front work has advanced the session by `tokens`, after taking back `rewind`.
  void Commit(Session& session, int64_t tokens, int64_t rewind);
  // The front work is over, committed or not.
  void Release(Session& session);

  // For a session that has just ended.
  void OnEnded(Session& session, bool keep_file);
  // Frees the memory of a session that has ended and has no work. If its state is moving, returns
  // false and marks it dirty later.
  bool Free(Session& session);

  // Call when no session is dirty. Gives room to those that wait, and starts the moves that
  // have become possible.
  void Advance();
  void FinishDiskJob(const SessionKey& key, const absl::Status& status);
  std::vector<DiskJob> TakeDiskJobs();
  // Call after Advance and FinishDiskJob, before any session is settled.
  std::vector<Failure> TakeFailures() { return std::exchange(failures_, {}); }
  void OnDeviceFailed();

  // For the copies that moves need, and for saves and removals.
  Mover& mover() { return mover_; }
  SessionFiles& files() { return files_; }
  PrefixCache& cache() { return cache_; }

  bool idle() const;
  void Count(SchedulerStats& stats) const;

 private:
  using Shortage = Placement::Shortage;

  struct Model {
    SessionList waiting;             // For room.
    SessionList waiting_to_prefill;  // For one of the model's prefill_slots.
    // What the first waiting session lacks, if only preempting a busy session can free it.
    std::optional<Shortage> shortage;

    SessionList idle;      // On the device, the longest idle first.
    SessionList unpinned;  // On the device.
  };

  bool Request(Session& session, const Demand& demand);
  Placement::Need NeedOf(const Session& session, const Demand& demand) const;
  int64_t FreePrefillSlots(int model) const;
  std::optional<Shortage> TryAcquire(Session& session);
  void UpdateLists(Session& session, bool idle);
  bool WaitForLeader(Session& session);
  std::optional<Shortage> AcquireWithHit(Session& session, const Placement::Need& need);
  void ServeWaiting(int index);
  void ServeSessionless();
  void RefuseWaiting(Session& session, Failure::Scope scope, Refusal refusal);

  bool EvictFor(const Session& session, const Shortage& shortage, bool may_use_disk = true);
  bool EvictionsCover(int model, const Shortage& shortage) const;
  bool MayYetFreePages(const Session& session) const;
  bool Preempt(Session& session);
  void RefillSpareSlots(int model);
  void EvictOtherModels(int model, absl::Time idle_before);
  void TrimHostTier();
  Session* FindIdle(int model, absl::FunctionRef<bool(Session&)> test) const;
  Session* EvictIdle(int model, bool may_use_disk, absl::FunctionRef<bool(Session&)> is_eligible);
  std::optional<Tier> PrepareEviction(Session& session, bool may_use_disk);
  void Evict(Session& session, Tier destination);

  Context& context_;
  Placement placement_;
  SessionFiles files_;
  Mover mover_;
  PrefixCache cache_;
  SessionlessBudget calls_;
  std::vector<Model> models_;
  SessionList busy_;  // Those that have room on the device and are using it.
  SessionList idle_on_host_;
  std::vector<Failure> failures_;
};

}  // namespace rondo
