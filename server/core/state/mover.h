#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/backend/backend.h"
#include "server/core/disk_job.h"
#include "server/core/sessions/context.h"
#include "server/core/state/placement.h"
#include "server/core/state/session_files.h"

namespace rondo {

// Takes a state through the phases of a move or a save: see State::Phase. A state's old place is
// given up only once the new one has it, so a move that fails loses nothing.
//
// Between the device and the host tier a state takes one copy, and from there to the disk one
// write. Between the device and the disk it goes through the buffer of one of the disk's lanes, a
// part at a time: a read and then a copy, or a copy and then a write. A session that has a disk
// lane never waits for anything that needs another, so they cannot deadlock.
class Mover {
 public:
  // The staging memory that one disk lane needs.
  static int64_t BufferBytes(std::span<const ModelPlan> models);

  // `buffers` is divided among the disk's lanes. It is empty if there is no disk.
  Mover(Context& context, Placement& placement, SessionFiles& files, std::span<std::byte> host_tier,
        std::span<std::byte> buffers);

  // Starts to track a session that has just been given its allocation.
  void Add(Session& session, Tier tier);
  // Stops tracking a session that has ended. If a job still uses it, returns false and marks it
  // dirty later.
  bool Remove(Session& session);

  // Starts to restore an offloaded session that now has device memory. It has waited since `since`.
  void Restore(Session& session, absl::Time since);
  // Starts to offload a settled session with no work running. Unless the session is in the host
  // tier, its reservation must be in `destination`.
  void Evict(Session& session, Tier destination);
  // Call whenever a live session that is neither running nor blocked has changed. Starts the save
  // that it wants, if it can.
  void StartRequestedSave(Session& session);
  // Gives free disk lanes to the sessions that wait for one. Background saves alternate with the
  // rest: restores, evictions and saves that a client waits for.
  void UseDiskLanes();

  // A commit has added tokens, or has only taken `rewind` back.
  static void NoteCommit(Session& session, int64_t tokens, int64_t rewind);

  // The sessions of a model that wait for a copy to the device, and for one from it.
  SessionList& copies_in(int model) { return models_[model].copies_in; }
  SessionList& copies_out(int model) { return models_[model].copies_out; }
  // AddCopies adds a session's copies to an ImportJob or an ExportJob. Call FinishCopies when that
  // job ends.
  void AddCopies(const Session& session, std::vector<StateTransfer>& states,
                 std::vector<PageTransfer>& pages) const;
  void FinishCopies(Session& session);
  // Gives up the session's move or save, and leaves its state where it was.
  void Abandon(Session& session, const absl::Status& why);

  std::vector<DiskJob> TakeDiskJobs() { return std::exchange(jobs_, {}); }
  // The session whose read or write is in flight, or null.
  Session* FindDiskJob(const SessionKey& key) const;
  void FinishDiskJob(Session& session, const absl::Status& status);

  // The last write failed. Writes that nobody waits for are then put off.
  bool disk_failing() const { return disk_failing_; }
  bool idle() const { return moves_ == 0 && awaited_.empty() && background_.empty(); }
  // What the evictions under way will free.
  int64_t leaving_device_bytes(int model) const { return models_[model].leaving_device_bytes; }
  int64_t leaving_host_bytes() const { return leaving_host_bytes_; }
  // Fills in each tier's usage, except the count of device pages, which DevicePool has.
  void Count(SchedulerStats& stats) const { stats.tiers = use_; }

 private:
  using Phase = State::Phase;

  struct Model {
    SessionList copies_in;
    SessionList copies_out;
    int64_t leaving_device_bytes = 0;
  };

  // Its buffer holds a slot's canonical form, the tail, and then a part's sealed pages: see
  // PageCounts.
  struct DiskLane {
    std::byte* buffer;
    Session* session = nullptr;
    bool in_flight = false;  // Whether a DiskJob is running.

    // The state as it was when the reading or writing began.
    SessionFile file;
    uint64_t version = 0;
    absl::Time since;
    bool first_part = true;
    int64_t next_page = 0;
  };

  // The range of pages in the current part.
  struct Part {
    int64_t first;
    int64_t end;
    int64_t sealed;  // `sealed` and `all` count the whole state's pages.
    int64_t all;
  };

  void SetPhase(Session& session, Phase phase);
  void StartSave(Session& session);
  void StartReading(Session& session);
  void StartWriting(Session& session);
  void ReadOrWritePart(Session& session);
  void FinishWriting(Session& session, const absl::Status& status);
  void FinishRestore(Session& session);
  void Arrive(Session& session);
  void FinishEviction(Session& session);
  void Settle(Session& session);

  DiskLane& LaneOf(const Session& session) { return lanes_[*session.state.move_.disk_lane]; }
  Part PartOf(const DiskLane& lane) const;
  std::byte* SlotMemory(const Session& session) const;
  std::byte* PageMemory(const Session& session, int64_t index) const;

  void SetTier(Session& session, Tier tier);
  void Charge(const Session& session, int64_t sign);
  void Report(const Session& session, StateEvent::Kind kind, Tier to, absl::Time since,
              const absl::Status& status) const;

  Context& context_;
  Placement& placement_;
  SessionFiles& files_;
  const std::span<std::byte> host_tier_;
  std::vector<Model> models_;
  std::array<SchedulerStats::TierUse, kNumTiers> use_;
  int64_t moves_ = 0;
  int64_t leaving_host_bytes_ = 0;

  std::vector<DiskLane> lanes_;
  SessionList awaited_;
  SessionList background_;
  bool background_next_ = false;
  bool disk_failing_ = false;
  std::vector<DiskJob> jobs_;
};

}  // namespace rondo
