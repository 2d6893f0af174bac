#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/core/request.h"
#include "server/core/scheduler.h"
#include "tests/server/hash_backend.h"
#include "tests/server/rig.h"

namespace rondo::test {

// How often each kind of thing has happened.
using Tally = std::map<std::string, int>;

// An append as its client remembers it. Every retry and duplicate shares one.
struct Request {
  struct Commit {
    Words output;
    Answer answer;
  };

  Position end() const { return header.position + (std::ssize(tokens) - header.rewind); }

  // Such a request is the only kind that may commit twice.
  bool changes_nothing() const { return tokens.empty() && header.rewind == 0; }

  Append header;
  Words tokens;
  std::optional<Commit> commit;
  int waiters = 0;  // Calls that the scheduler has accepted for it and not yet answered.
};

// The promises of the protocol as a simple model, with no slots, lanes or batches. It is told what
// clients did and what they heard, and fails the test if they could not have heard that.
class Oracle {
 public:
  // One life of a session id.
  struct Life {
    // Once the queue has committed.
    Position NextPosition() const;
    int64_t NextRewindable() const;

    Epoch epoch{};
    std::set<Epoch> epochs;  // The present one included.
    std::string opening_request;
    Position position{};
    uint64_t state = 0;
    Words undo;            // The state before each token that can be taken back.
    bool rewound = false;  // Since the last token.
    std::deque<Request*> queue;
    int exports = 0;
    absl::Time last_active;
    std::optional<Reason> ended;
  };

  Oracle(const Rig& rig, Tally& tally) : rig_(rig), tally_(tally) {}

  const Life* Find(const SessionKey& key) const { return FindLive(key).get(); }

  // Each reports an event that has just happened. Requests must outlive the oracle.
  void Submitted(const std::shared_ptr<RecordedCall>& call, const std::vector<Request*>& requests);
  void Exported(const SessionKey& key, std::shared_ptr<RecordedExport> result);
  void Imported(const Import& request, uint64_t state, const Answer& answer);
  void Closed(const SessionKey& key, Epoch epoch, const Answer& answer);
  void DeviceFailed() { failed_ = true; }

  // Call after every event: judges the new answers, and what the scheduler says of every session.
  void Check();

  bool all_answered() const { return appends_.empty() && exports_.empty(); }

 private:
  struct PendingAppend {
    std::shared_ptr<RecordedCall> call;
    size_t index;
    Request* request;
    std::shared_ptr<Life> life;
  };

  struct PendingExport {
    std::shared_ptr<RecordedExport> result;
    std::shared_ptr<Life> life;
  };

  std::shared_ptr<Life> FindLive(const SessionKey& key) const;
  Reason WhyGone(const SessionKey& key) const;
  std::optional<Reason> WhyNotOpen(const SessionKey& key, const std::string& request_id) const;
  std::optional<Reason> WhyNotAppend(const Request& request) const;
  static std::optional<Reason> WhyNotNext(const Life& life, const Append& header);
  std::shared_ptr<Life> Begin(const SessionKey& key, const std::string& request_id);

  void Accept(const std::shared_ptr<RecordedCall>& call, size_t index, Request& request);
  void JudgeAtOnce(const Request& request, const AppendOutcome& outcome);
  void JudgeAnswer(const PendingAppend& pending);
  void Apply(Life& life, Request& request, Epoch next_epoch);
  void JudgeCommit(const PendingAppend& pending, const AppendOutcome& outcome);
  void JudgeFailure(const PendingAppend& pending, Reason reason);
  void JudgeExport(const PendingExport& pending);
  void JudgeSession(const SessionKey& key);

  const Rig& rig_;
  Tally& tally_;
  absl::flat_hash_map<SessionKey, std::vector<std::shared_ptr<Life>>> lives_;  // The latest last.
  std::set<Epoch> used_epochs_;
  std::vector<PendingAppend> appends_;
  std::vector<PendingExport> exports_;
  std::vector<const Life*> lost_an_append_;  // Since the last Check.
  bool failed_ = false;
};

}  // namespace rondo::test
