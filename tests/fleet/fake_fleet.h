// Schedulers that share a directory and a volume in memory. It runs their fleet jobs as Fleet does,
// but one step at a time, so that any step can fail and any other event can come between two.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "server/core/fleet_job.h"
#include "tests/server/rig.h"

namespace rondo::test {

// Every session has the same model and identity, so the directory is keyed by id.
class FakeFleet {
 public:
  struct Task {
    FleetJob job;
    int step = 0;
    uint64_t ticket = 0;  // The owner's ticket, as a claim last read it.
  };

  struct Replica {
    explicit Replica(const Scheduler::Options& options) : rig(options, /*has_disk=*/true) {}

    Rig rig;
    std::map<std::string, uint64_t> tickets;  // Its claims, by session id.
    std::vector<Task> tasks;
    int crashes = 0;
  };

  FakeFleet(const Scheduler::Options& options, int size, std::mt19937_64& random)
      : random_(random) {
    for (int index = 0; index < size; ++index) Restart(replicas.emplace_back(options));
  }

  // Takes one of the replica's device, disk or fleet jobs one step further, if it has any.
  void Advance(Replica& replica, bool may_fail) {
    Rig& rig = replica.rig;
    for (FleetJob& job : rig.scheduler().TakeFleetJobs()) {
      for (const Task& other : replica.tasks) EXPECT_NE(other.job.key, job.key);
      replica.tasks.push_back({std::move(job)});
    }
    rig.StartDiskJobs();
    for (const DiskJob& job : rig.disk.jobs) {
      EXPECT_TRUE(replica.tickets.contains(job.file.key.id))
          << "a disk job for a session that it does not own";
    }
    const bool fails = may_fail && random_() % 25 == 0;
    const size_t choice = random_() % 3;
    if (choice == 0) {
      const int lane = static_cast<int>(random_() % rig.limits.lanes);
      rig.scheduler().lane_busy(lane) ? rig.Finish(lane) : static_cast<void>(rig.Start(lane));
    } else if (choice == 1 && !rig.disk.jobs.empty()) {
      const auto fate = static_cast<FakeDisk::Fate>(fails ? 1 + random_() % 2 : 0);
      rig.FinishDiskJob(random_() % rig.disk.jobs.size(), fate);
    } else if (!replica.tasks.empty()) {
      std::swap(replica.tasks[random_() % replica.tasks.size()], replica.tasks.back());
      Task& task = replica.tasks.back();
      const bool is_claim = task.job.kind == FleetJob::Kind::kClaim;
      if (is_claim ? Claim(replica, task, fails) : Leave(replica, task, fails)) {
        replica.tasks.pop_back();
      }
    }
  }

  // Orphans its files, and starts it afresh. Returns the ids that it held.
  std::set<std::string> Crash(Replica& replica) {
    for (auto& [name, file] : std::exchange(replica.rig.disk.files, {})) {
      file.current = false;
      unowned_[name] = {.file = std::move(file), .sealed = replica.rig.disk.sealed[name]};
    }
    std::set<std::string> held;
    for (const auto& [id, ticket] : std::exchange(replica.tickets, {})) held.insert(id);
    replica.tasks.clear();
    ++replica.crashes;
    Restart(replica);
    return held;
  }

  std::deque<Replica> replicas;
  int64_t handovers = 0;

 private:
  struct Entry {
    Replica* owner = nullptr;
    uint64_t ticket = 0;
    History history;
  };

  struct UnownedFile {
    FakeDisk::File file;  // Its state is empty if it has never been saved.
    std::vector<Words> sealed;
    std::vector<ReplyCache::Reply> replies;
  };

  void Restart(Replica& replica) {
    replica.rig.Restart(/*after_clean_stop=*/false, Epoch{1 + (random_() >> 12)});
  }

  static bool Holds(const Replica& replica, const std::string& id, uint64_t ticket) {
    const auto found = replica.tickets.find(id);
    return found != replica.tickets.end() && found->second == ticket;
  }

  // Claim and Leave each run one step of a job, and return whether the job has ended. A claim's
  // steps are to have the owner release the session (0), to swap the ticket (1) and to take the
  // file (2).
  bool Claim(Replica& replica, Task& task, bool fails) {
    const SessionKey key = task.job.key;
    Rig& rig = replica.rig;
    Entry& entry = directory_[key.id];
    if (fails) {
      rig.scheduler().FinishClaim(key, absl::UnavailableError("timed out"), rig.now);
      return true;
    }
    if (task.step == 0 || (task.step == 1 && entry.ticket != task.ticket)) {
      task.ticket = entry.ticket;
      task.step = entry.owner == nullptr || !Holds(*entry.owner, key.id, entry.ticket) ? 1 : 0;
      if (task.step == 0) entry.owner->rig.scheduler().Release(key, entry.owner->rig.now);
      return false;
    }
    if (task.step++ == 1) {
      entry.owner = &replica;
      entry.ticket = replica.tickets[key.id] = ++tickets_;
      return false;
    }

    Claimed claimed{.entry = {.history = entry.history}};
    UnownedFile unowned;
    if (auto node = unowned_.extract(FakeDisk::NameOf(key))) {
      unowned = std::move(node.mapped());
      claimed.entry.lost = unowned.file.state.empty();
    }
    if (!unowned.file.state.empty()) {
      claimed.session = unowned.file.Describe();
      claimed.replies = std::move(unowned.replies);
      ++handovers;
    }
    rig.disk.files[FakeDisk::NameOf(key)] = std::move(unowned.file);
    rig.disk.sealed[FakeDisk::NameOf(key)] = std::move(unowned.sealed);
    rig.scheduler().FinishClaim(key, std::move(claimed), rig.now);
    return true;
  }

  // Gives up the file (step 0), and then the claim (1).
  bool Leave(Replica& replica, Task& task, bool fails) {
    const FleetJob& job = task.job;
    Rig& rig = replica.rig;
    if (fails) {
      rig.scheduler().FinishLeaving(job.key, absl::UnavailableError("timed out"), rig.now);
      return true;
    }
    if (task.step++ == 0) {
      auto node = rig.disk.files.extract(FakeDisk::NameOf(job.key));
      if (node && job.kind == FleetJob::Kind::kDeleteClaim) {
        EXPECT_TRUE(node.mapped().state.empty()) << "it drops a saved session";
      } else if (node) {
        node.mapped().current = true;
        unowned_[node.key()] = {std::move(node.mapped()),
                                std::exchange(rig.disk.sealed[node.key()], {}), job.replies};
      }
      return false;
    }
    const bool has_history =
        job.kind == FleetJob::Kind::kDeleteClaim || job.kind == FleetJob::Kind::kLose;
    if (has_history) directory_[job.key.id].history = job.history;
    replica.tickets.erase(job.key.id);
    rig.scheduler().FinishLeaving(job.key, absl::OkStatus(), rig.now);
    return true;
  }

  std::mt19937_64& random_;
  std::map<std::string, Entry> directory_;
  std::map<std::string, UnownedFile> unowned_;
  uint64_t tickets_ = 0;
};

}  // namespace rondo::test
