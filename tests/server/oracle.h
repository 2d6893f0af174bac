#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/core/request.h"
#include "tests/server/ledger.h"
#include "tests/server/rig.h"

namespace rondo::test {

// Checks the protocol's guarantees. It is told every request and every answer, and fails the test
// if the protocol does not allow that answer.
//
// oracle_tokens.cc judges appends and generations, and oracle.cc the rest.
class Oracle {
 public:
  Oracle(Rig& rig, Quotas quotas, Tally& tally)
      : rig_(rig), quotas_(std::move(quotas)), tally_(tally), ledger_(tally) {}

  const ExpectedSession* Find(const SessionKey& key) const { return ledger_.FindLive(key).get(); }

  // Each reports an event that has just happened. Requests must outlive the oracle.
  void Submitted(const std::shared_ptr<RecordedCall>& call, const std::vector<Request*>& requests);
  void Submitted(const std::shared_ptr<RecordedGeneration>& call, Request& request);
  void Exported(const SessionKey& key, const std::shared_ptr<Recorded>& result);
  void Imported(const Import& part, uint64_t state, const std::shared_ptr<Recorded>& result);
  void Aborted(const AbortImport& request);
  void Forked(const Fork& request, const std::shared_ptr<Recorded>& result);
  void Saved(const SessionKey& key, Epoch epoch, const std::shared_ptr<Recorded>& result);
  void Closed(const SessionKey& key, Epoch epoch, const std::shared_ptr<Recorded>& result);
  void Kept(const Keep& request, const Answer& answer);
  void DeviceFailed() { failed_ = true; }
  void DiskJobFailed() { disk_just_failed_ = disk_has_failed_ = true; }
  void Stopping() { stopping_ = true; }
  void Restarted(bool after_clean_stop);

  // Call after every event: judges the new answers, and what the scheduler says of every session.
  void Check();

  bool all_answered() const { return pending_.empty(); }

 private:
  // A call that the scheduler has accepted. They are judged in the order in which their work was
  // accepted, which puts every cause before its effects.
  struct Pending {
    const Request* work;  // Null unless it is an append or a generation.
    std::shared_ptr<ExpectedSession> session;
    std::function<bool()> judge;  // Returns whether the call has had its last answer.
  };

  void Await(Pending pending);
  void Await(const std::shared_ptr<ExpectedSession>& session,
             const std::shared_ptr<Recorded>& result, std::function<void(const Answer&)> judge);
  // Judges the answered calls of one session, or of all. Returns how many there were.
  size_t JudgePending(const ExpectedSession* only = nullptr);

  std::shared_ptr<ExpectedSession> Begin(const SessionKey& key, const std::string& request_id);
  // The oracle does not model memory or queues, so it lets most such refusals pass.
  bool IsLackOfRoom(std::optional<Reason> reason, const SessionKey& key);
  // Each WhyNot function gives the refusal that is due, or nothing if the request should pass.
  std::optional<Reason> WhyNotFound(const SessionKey& key) const;
  // For a Close or a Keep, which may name any epoch that the session has been in.
  std::optional<Reason> WhyNotEverInEpoch(const SessionKey& key, Epoch epoch) const;
  // Judges an import or a fork that is refused or is a retry. Returns false if it is new work.
  bool JudgeRepeat(const SessionKey& key, const std::string& request_id,
                   const std::shared_ptr<Recorded>& result);
  // Judges the failure of work that had been accepted.
  void JudgeDrop(ExpectedSession& session, Reason reason, bool caller_is_gone = false);
  void JudgeSession(const SessionKey& key);

  std::optional<Reason> WhyNotEvenAsRetry(const Append& header) const;
  std::optional<Reason> WhyNotAppend(const Request& request) const;
  std::shared_ptr<ExpectedSession> Accept(Request& request);
  void JudgeAtOnce(const Request& request, const AppendOutcome& outcome);
  void JudgeAnswer(ExpectedSession& session, Request& request, const RecordedCall& call,
                   const AppendOutcome& outcome);
  void JudgeFailedCall(ExpectedSession& session, Request& request, Reason reason,
                       bool caller_is_gone);
  void JudgeResumption(const std::shared_ptr<RecordedGeneration>& call, Request& request);
  // Judges the tokens of a generation as they come, and then its end.
  void Follow(const std::shared_ptr<ExpectedSession>& session,
              const std::shared_ptr<RecordedGeneration>& call, Request& request);
  void JudgeTokens(ExpectedSession& session, Request& request, const RecordedGeneration& call,
                   size_t& judged);

  Rig& rig_;
  const Quotas quotas_;
  Tally& tally_;
  Ledger ledger_;
  std::list<Pending> pending_;
  bool failed_ = false;
  bool stopping_ = false;
  bool disk_has_failed_ = false;
  // Since the last Check.
  bool disk_just_failed_ = false;
  std::set<const ExpectedSession*> lost_work_;
  // Checked once all answers are in, since a failure can spread through a chain of forks.
  std::vector<const ExpectedSession*> blamed_earlier_work_;
};

}  // namespace rondo::test
