#include "tests/server/oracle.h"

#include <algorithm>
#include <utility>

#include "gmock/gmock.h"

namespace rondo::test {
namespace {

bool IsAnswered(const AppendOutcome& outcome) { return outcome.answer.refusal || outcome.payload; }

// The oracle does not model memory or queues, so it lets these pass whenever they come at once.
bool IsLackOfRoom(std::optional<Reason> reason) {
  return reason == Reason::kOverloaded || reason == Reason::kPoolFull;
}

}  // namespace

Position Oracle::Life::NextPosition() const {
  Position next = position;
  for (const Request* request : queue) next = next + std::ssize(request->tokens);
  return next;
}

std::shared_ptr<Oracle::Life> Oracle::FindLive(const SessionKey& key) const {
  const auto found = lives_.find(key);
  if (found == lives_.end() || found->second.empty() || found->second.back()->ended) return nullptr;
  return found->second.back();
}

Reason Oracle::WhyGone(const SessionKey& key) const {
  const auto found = lives_.find(key);
  if (found == lives_.end() || found->second.empty()) return Reason::kUnknownSession;
  return found->second.back()->ended.value();
}

std::optional<Reason> Oracle::WhyNotOpen(const SessionKey& key,
                                         const std::string& request_id) const {
  if (failed_) return Reason::kDeviceFailed;
  if (const Life* life = Find(key)) {
    if (life->opening_request == request_id) return std::nullopt;
    return Reason::kSessionExists;
  }
  if (!lives_.contains(key)) return std::nullopt;
  for (const auto& life : lives_.at(key)) {
    if (life->opening_request == request_id) return life->ended;
  }
  return std::nullopt;
}

std::optional<Reason> Oracle::WhyNotAppend(const Request& request) const {
  const Append& header = request.header;
  if (failed_) return Reason::kDeviceFailed;
  if (header.refusal) return header.refusal->reason;
  if (header.open) return WhyNotOpen(header.session, header.request_id);
  const Life* life = Find(header.session);
  if (life == nullptr) return WhyGone(header.session);
  if (life->epoch != header.epoch) return Reason::kWrongEpoch;
  if (request.waiters > 0 || request.committed_output) return std::nullopt;
  if (header.position != life->NextPosition()) return Reason::kWrongPosition;
  return std::nullopt;
}

std::shared_ptr<Oracle::Life> Oracle::Begin(const SessionKey& key, const std::string& request_id) {
  auto& lives = lives_[key];
  const Epoch epoch = rig_.scheduler.Describe(key).epoch;
  for (const auto& earlier : lives) EXPECT_NE(earlier->epoch, epoch);
  ++tally_[lives.empty() ? "open" : "reopen"];
  return lives.emplace_back(std::make_shared<Life>(
      Life{.epoch = epoch, .opening_request = request_id, .last_active = rig_.now}));
}

void Oracle::Submitted(const std::shared_ptr<RecordedCall>& call,
                       const std::vector<Request*>& requests) {
  for (size_t index = 0; index < requests.size(); ++index) {
    if (IsAnswered(call->outcomes[index])) {
      JudgeAtOnce(*requests[index], call->outcomes[index]);
    } else {
      Accept(call, index, *requests[index]);
    }
  }
}

void Oracle::Accept(const std::shared_ptr<RecordedCall>& call, size_t index, Request& request) {
  ASSERT_EQ(WhyNotAppend(request), std::nullopt) << "accepted " << request.header.request_id;
  if (request.committed_output) {
    ASSERT_TRUE(request.tokens.empty()) << request.header.request_id << " would run twice";
    request.committed_output.reset();  // Repeating no tokens changes nothing.
  }
  std::shared_ptr<Life> life = FindLive(request.header.session);
  if (life == nullptr) life = Begin(request.header.session, request.header.request_id);
  if (request.waiters++ == 0) {
    ++tally_[life->queue.empty() ? "append" : "pipelined append"];
    life->queue.push_back(&request);
  } else {
    ++tally_["attach"];
  }
  appends_.push_back({call, index, &request, life});
}

void Oracle::JudgeAtOnce(const Request& request, const AppendOutcome& outcome) {
  const std::optional<Reason> reason = ReasonOf(outcome.answer);
  const std::optional<Reason> expected = WhyNotAppend(request);
  ++tally_[reason ? std::string(NameOf(*reason)) : "replay"];
  if (IsLackOfRoom(reason)) {
    EXPECT_TRUE(expected || request.tokens.empty() || !request.committed_output)
        << "a retry of a commit needs no room";
  } else if (expected) {
    EXPECT_EQ(reason, expected);
  } else if (reason) {
    EXPECT_EQ(reason, Reason::kReplyLost);
    EXPECT_TRUE(request.committed_output || request.tokens.empty());
  } else {
    EXPECT_TRUE(outcome.replayed);
    EXPECT_EQ(ReadWords(*outcome.payload), request.committed_output);
    EXPECT_EQ(outcome.answer.position, request.header.position + std::ssize(request.tokens));
  }
  if (reason && !failed_) {
    const Life* life = Find(request.header.session);
    EXPECT_EQ(outcome.answer.position, life ? life->position : Position{});
    EXPECT_EQ(outcome.answer.epoch, life ? life->epoch : Epoch{});
  }
}

void Oracle::JudgeCommit(const PendingAppend& pending, const AppendOutcome& outcome) {
  Request& request = *pending.request;
  Life& life = *pending.life;
  EXPECT_FALSE(failed_);
  EXPECT_EQ(outcome.times.has_value(), !request.committed_output);
  if (!request.committed_output) {
    ASSERT_THAT(life.queue, testing::Not(testing::IsEmpty()));
    ASSERT_EQ(life.queue.front(), &request) << "committed out of order";
    life.queue.pop_front();
    EXPECT_EQ(life.position, request.header.position);
    life.position = life.position + std::ssize(request.tokens);
    request.committed_output = AdvanceHash(life.state, request.tokens);
    ++tally_[PhaseOf(std::ssize(request.tokens)) == Phase::kDecode ? "decode" : "prefill"];
    if (life.ended) ++tally_["commit despite close"];
    if (pending.call->GoneAt(rig_.now)) ++tally_["commit despite cancel"];
  }
  EXPECT_EQ(ReadWords(*outcome.payload), request.committed_output);
  EXPECT_EQ(outcome.answer.position, life.position);
  EXPECT_EQ(outcome.answer.epoch, life.epoch);
}

void Oracle::JudgeFailure(const PendingAppend& pending, Reason reason) {
  Request& request = *pending.request;
  Life& life = *pending.life;
  ++tally_[absl::StrCat("queued, then ", NameOf(reason))];
  if (reason == Reason::kCancelled || reason == Reason::kDeadlineExceeded) {
    EXPECT_TRUE(pending.call->GoneAt(rig_.now)) << "failed a caller that was still waiting";
  } else if (reason == Reason::kEarlierAppendFailed) {
    EXPECT_THAT(lost_an_append_, testing::Contains(&life));
  } else {
    EXPECT_EQ(reason, failed_ ? Reason::kDeviceFailed : life.ended);
  }
  if (request.waiters > 0) {
    ++tally_["a caller leaves, another stays"];
    return;
  }
  std::erase(life.queue, &request);
  if (request.header.open && !life.ended && !failed_) {
    life.ended = Reason::kUnknownSession;
    lives_[request.header.session].pop_back();
    ++tally_["failed open"];
  }
}

void Oracle::Exported(const SessionKey& key, std::shared_ptr<RecordedExport> result) {
  const std::shared_ptr<Life> life = FindLive(key);
  if (!result->answer) {
    ASSERT_NE(life, nullptr);
    ++life->exports;
    exports_.push_back({std::move(result), life});
  } else if (!failed_) {
    EXPECT_EQ(ReasonOf(*result->answer), life ? Reason::kOverloaded : WhyGone(key));
  }
}

void Oracle::JudgeExport(const PendingExport& pending) {
  Life& life = *pending.life;
  --life.exports;
  life.last_active = rig_.now;
  if (pending.result->answer->refusal) {
    EXPECT_TRUE(failed_ || life.ended);
    return;
  }
  ++tally_["export"];
  EXPECT_EQ(pending.result->answer->position, life.position);
  EXPECT_EQ(pending.result->state, life.state);
}

void Oracle::Imported(const Import& request, uint64_t state, const Answer& answer) {
  if (IsLackOfRoom(ReasonOf(answer))) return;
  ASSERT_EQ(ReasonOf(answer), WhyNotOpen(request.session, request.request_id));
  if (answer.refusal) {
    ++tally_[absl::StrCat("import: ", NameOf(answer.refusal->reason))];
  } else if (Find(request.session) != nullptr) {
    ++tally_["repeated import"];
  } else {
    const std::shared_ptr<Life> life = Begin(request.session, request.request_id);
    life->position = request.position;
    life->state = state;
    ++tally_["import"];
  }
}

void Oracle::Closed(const SessionKey& key, Epoch epoch, const Answer& answer) {
  const std::shared_ptr<Life> life = FindLive(key);
  std::optional<Reason> expected;
  if (failed_) {
    expected = Reason::kDeviceFailed;
  } else if (life == nullptr) {
    if (WhyGone(key) != Reason::kSessionClosed) expected = WhyGone(key);
  } else if (epoch != Epoch{} && epoch != life->epoch) {
    expected = Reason::kWrongEpoch;
  } else {
    life->ended = Reason::kSessionClosed;
    ++tally_["close"];
  }
  EXPECT_EQ(ReasonOf(answer), expected);
}

void Oracle::JudgeSession(const SessionKey& key) {
  const Answer answer = rig_.scheduler.Describe(key);
  const std::shared_ptr<Life> life = FindLive(key);
  if (life != nullptr && ReasonOf(answer) == Reason::kSessionExpired) {
    EXPECT_TRUE(life->queue.empty() && life->exports == 0) << "a busy session expired";
    EXPECT_GE(rig_.now - life->last_active, rig_.limits.idle_timeout);
    life->ended = Reason::kSessionExpired;
    ++tally_["expiry"];
  } else if (life == nullptr) {
    EXPECT_EQ(ReasonOf(answer), WhyGone(key));
  } else {
    EXPECT_EQ(ReasonOf(answer), std::nullopt);
    EXPECT_EQ(answer.epoch, life->epoch);
    EXPECT_EQ(answer.position, life->position);
    EXPECT_EQ(answer.position + answer.queued_tokens, life->NextPosition());
  }
}

void Oracle::Check() {
  lost_an_append_.clear();
  for (const PendingAppend& pending : appends_) {
    const std::optional<Reason> reason = ReasonOf(pending.call->outcomes[pending.index].answer);
    if (reason == Reason::kCancelled || reason == Reason::kDeadlineExceeded) {
      lost_an_append_.push_back(pending.life.get());
    }
  }
  std::erase_if(appends_, [this](const PendingAppend& pending) {
    const AppendOutcome& outcome = pending.call->outcomes[pending.index];
    if (!IsAnswered(outcome)) return false;
    --pending.request->waiters;
    pending.life->last_active = rig_.now;
    if (outcome.answer.refusal) {
      JudgeFailure(pending, outcome.answer.refusal->reason);
    } else {
      JudgeCommit(pending, outcome);
    }
    return true;
  });
  std::erase_if(exports_, [this](const PendingExport& pending) {
    if (pending.result->answer) JudgeExport(pending);
    return pending.result->answer.has_value();
  });
  if (failed_) return;
  for (const auto& [key, lives] : lives_) JudgeSession(key);
}

}  // namespace rondo::test
