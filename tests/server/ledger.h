// The Oracle's reference model: the sessions that should exist, given the answers that clients have
// had. It has no slots, tiers, lanes or batches.
#pragma once

#include <cstdint>
#include <deque>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/core/generate.h"
#include "server/core/request.h"
#include "tests/server/fake_disk.h"
#include "tests/server/hash_backend.h"

namespace rondo::test {

// How often each kind of event has happened, to show what a simulation has covered.
using Tally = std::map<std::string, int>;

// An append or a generation as its client remembers it. Every retry and duplicate shares one.
struct Request {
  struct Commit {
    std::string output;
    Answer answer;
  };

  Position end() const { return header.position + (std::ssize(tokens) - header.rewind); }

  // Such a request is the only kind that may commit twice.
  bool changes_nothing() const { return tokens.empty() && header.rewind == 0 && drawn.empty(); }

  FinishReason finish() const;

  Append header;
  Words tokens;
  std::optional<GenerateSettings> settings;  // Set for a generation, whose prompt is the above.
  Position max_context{};                    // Of its model, or 0 for no limit.
  std::optional<Commit> commit;
  std::vector<SampledToken> drawn;
  int waiters = 0;  // Calls that the scheduler has accepted for it and not yet answered.
};

// A session after some commit.
struct CommittedState {
  Epoch epoch{};
  Position position{};
  uint64_t state = 0;
  Words undo;              // The state before each token that can be taken back.
  bool rewound = false;    // Since the last token.
  std::string generation;  // The latest generation's request id, and its token count.
  size_t drawn = 0;
};

// One session, from its open to its end. An id that is opened again gets a new one.
struct ExpectedSession : CommittedState {
  // What these will be once everything queued has committed.
  Position NextPosition() const;
  int64_t NextRewindable() const;

  // The refusal due to a request that names this epoch, or this epoch and position, if any.
  std::optional<Reason> WhyNotInEpoch(Epoch named) const;
  std::optional<Reason> WhyNotNext(Epoch named, Position expected, int64_t rewind = 0) const;

  SessionKey key;
  Epoch first_epoch{};
  std::set<Epoch> epochs;  // The present one included.
  std::set<Epoch> crashed_epochs;
  std::string opening_request;
  Request* opened_by = nullptr;  // Unless that was an import or a fork.
  bool kept = false;
  bool rolled_back = false;
  std::optional<std::pair<Epoch, Position>> resumed;  // Where it last came back from a crash.

  // While it is being imported, and the last part is yet to come.
  std::optional<uint64_t> upload;
  bool upload_aborted = false;

  // From the last acknowledged save on, if there has been one.
  std::vector<CommittedState> history;
  bool must_survive = false;  // It has a file, so a crash may roll it back but not lose it.

  std::deque<Request*> queue;
  const Request* generating = nullptr;
  int calls = 0;  // Of any kind, accepted and not yet answered.
  absl::Time last_active;

  std::optional<Reason> ended;
  std::optional<Reason> tombstone;  // What the state folder says of its end, even if it came back.
  bool close_acknowledged = false;
};

class Ledger {
 public:
  explicit Ledger(Tally& tally) : tally_(tally) {}

  std::shared_ptr<ExpectedSession> FindLive(const SessionKey& key) const;
  std::shared_ptr<ExpectedSession> FindLatest(const SessionKey& key) const;
  const std::vector<SessionKey>& keys() const { return keys_; }  // All that were ever used.
  int64_t CountLive(const std::string& owner) const;

  Reason WhyGone(const SessionKey& key) const;
  // Empty if the request may create the session, or already has.
  std::optional<Reason> WhyNotOpen(const SessionKey& key, const std::string& request_id) const;

  std::shared_ptr<ExpectedSession> Begin(const SessionKey& key, const std::string& request_id,
                                         Epoch epoch);
  // Forgets a session whose open, import or fork has failed.
  void UndoOpen(ExpectedSession& session);
  void EnterEpoch(ExpectedSession& session, Epoch epoch);

  void Commit(ExpectedSession& session, Request& request, Epoch next_epoch);
  SampledToken Step(ExpectedSession& session, Request& request);

  // Fails the test unless the files are ones that a stop could have left, and takes every session
  // back to its file. Returns those that must now be in a new epoch.
  std::vector<ExpectedSession*> Restart(FakeDisk& disk, bool after_clean_stop);

 private:
  void Restore(ExpectedSession& session, const FakeDisk::File& file, bool after_clean_stop);

  Tally& tally_;
  // Each id's sessions, the latest last.
  absl::flat_hash_map<SessionKey, std::vector<std::shared_ptr<ExpectedSession>>> sessions_;
  std::vector<SessionKey> keys_;
  std::set<Epoch> used_epochs_;
};

}  // namespace rondo::test
