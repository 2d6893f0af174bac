#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "tests/server/oracle.h"
#include "tests/server/rig.h"

namespace rondo::test {

// Seeded clients that retry, cancel and stall, against a small scheduler, with jobs ending in any
// order, a disk that fails and a server that crashes. The Oracle judges every answer. Sizes are
// tiny, so that every limit is met often. The seed also chooses the tiers, the lanes, the faults,
// and whether the language model has pages, a prefix cache and speculation.
class Simulation {
 public:
  static constexpr int kLanguageModel = 1;

  Simulation(uint32_t seed, Tally& tally);

  void Run(int steps);

 private:
  // An import or a fork, as its client remembers it.
  struct Creation {
    SessionKey session;  // A fork's parent.
    std::string request_id;
    Epoch epoch{};
    Position position{};
    std::string child_id;  // Empty for an import.
    uint64_t state = 0;
  };

  // An import whose parts are being sent, a page at a time.
  struct Upload {
    Creation creation;
    uint64_t id = 0;
    int64_t next_page = 0;
    std::shared_ptr<Recorded> part;
  };

  // An export of a state with pages.
  struct Download {
    SessionKey session;
    std::shared_ptr<Recorded> first_part;
    std::shared_ptr<Recorded> part;
    Words sealed_rows;
  };

  struct Sessionless {
    std::shared_ptr<RecordedGeneration> call;
    std::vector<SampledToken> expected;
  };

  int Below(size_t bound) { return static_cast<int>(random_() % bound); }
  bool Chance(int percent) { return Below(100) < percent; }
  // A random element, usually one of the last eight.
  auto& Recent(auto& history);
  SessionKey AnyKey();
  // A key and an epoch, often those of an old request.
  Append AnyTarget();
  absl::Duration AnyTimeout();

  void Step();
  // These start a job on a free lane, or finish one that is in flight.
  void AdvanceAnyJob();
  void AdvanceLane(int lane);
  void AdvanceDisk();
  void PassTime();
  void DamageFile();

  Request& NewRequest(const SessionKey& key, const std::vector<Request*>& earlier);
  void SendAppends();
  void SendGeneration();
  Words AnyPrompt();
  void SendSessionless();
  void JudgeSessionless();
  static bool AnyAwaitsCache(const SchedulerStats& stats);
  void CrowdThePool();
  void CloseTheCrowd();
  void SendCreation();
  void SendPart(Upload& upload);
  // Each returns whether the transfer is over.
  bool Continue(Upload& upload);
  bool Continue(Download& download);
  void Abort(const Upload& upload);
  void ContinueAnyTransfer();
  void Close(const SessionKey& key, Epoch epoch);
  void SendOther();  // A close, a keep, a save or an export.
  void Cancel();
  void ReadTokens();

  void RunUntilIdle();
  void StopCleanly();
  void Restart(bool after_clean_stop);
  void WindDown();
  void ExpectAllRoomIsFree();

  std::mt19937_64 random_;
  Tally& tally_;
  const bool has_disk_;
  const bool disk_fails_;
  const bool device_fails_;
  const Scheduler::Options options_;
  Rig rig_;
  std::deque<Request> requests_;
  Oracle oracle_;

  // What clients may send again.
  std::vector<Request*> appends_;
  std::vector<Request*> generations_;
  std::vector<Creation> creations_;
  int last_request_id_ = 0;

  std::vector<std::shared_ptr<RecordedCall>> calls_;
  std::vector<std::shared_ptr<RecordedGeneration>> streams_;
  std::vector<Sessionless> sessionless_;
  std::vector<Upload> uploads_;
  std::vector<Download> downloads_;
  std::vector<SessionKey> crowd_;
  bool break_next_job_ = false;
  bool device_broken_ = false;
  int disk_failures_to_come_ = 0;
};

}  // namespace rondo::test
