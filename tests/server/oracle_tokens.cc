// The oracle's rules for appends and generations.

#include <algorithm>
#include <utility>

#include "gtest/gtest.h"
#include "tests/server/oracle.h"

namespace rondo::test {
namespace {

bool IsAnswered(const AppendOutcome& outcome) { return outcome.answer.refusal || outcome.payload; }

bool IsQueued(const Life& life, const Request& request) {
  return std::ranges::count(life.queue, &request) > 0;
}

void ExpectResultOf(const Request& request, const AppendOutcome& outcome) {
  ASSERT_TRUE(request.commit) << request.header.request_id << " never committed";
  EXPECT_EQ(outcome.payload->ReadOutput(), request.commit->output);
  EXPECT_EQ(outcome.answer.epoch, request.commit->answer.epoch);
  EXPECT_EQ(outcome.answer.position, request.commit->answer.position);
  EXPECT_EQ(outcome.answer.rewindable_tokens, request.commit->answer.rewindable_tokens);
}

void ExpectFinished(const Request& request, const RecordedGeneration& call) {
  EXPECT_EQ(ReasonOf(call.answer.value()), std::nullopt);
  EXPECT_TRUE(call.finish != FinishReason::kUnfinished && call.finish == request.finish());
  EXPECT_EQ(call.skip_tokens + call.tokens.size(), request.drawn.size());
  EXPECT_EQ(call.answer->position, request.end() + std::ssize(request.drawn));
}

}  // namespace

// What stops a request before it matters whether it is a retry.
std::optional<Reason> Oracle::WhyNotReach(const Append& header) const {
  if (failed_) return Reason::kDeviceFailed;
  if (header.refusal) return header.refusal->reason;
  const Life* life = Find(header.session);
  if (header.open) {
    if (header.rewind > 0 && life == nullptr) return Reason::kBeyondDraft;
    if (const auto why = ledger_.WhyNotOpen(header.session, header.request_id)) return why;
  }
  if (life == nullptr) return header.open ? std::nullopt : WhyNotFound(header.session);
  const bool crashed =
      life->crashed_epochs.contains(header.open ? life->first_epoch : header.epoch);
  return crashed ? std::optional(Reason::kRolledBack) : std::nullopt;
}

std::optional<Reason> Oracle::WhyNotAppend(const Request& request) const {
  const Append& header = request.header;
  if (const auto why = WhyNotReach(header)) return why;
  const Life* life = Find(header.session);
  if (header.open) return std::nullopt;
  if ((request.waiters > 0 || request.commit) && life->epochs.contains(header.epoch)) {
    return std::nullopt;
  }
  if (const auto why = life->WhyNotNext(header.epoch, header.position, header.rewind)) return why;
  const Position end = request.end() + (request.settings ? 1 : 0);
  const bool grows = request.settings || !request.tokens.empty();
  if (grows && request.max_context != Position{} && end > request.max_context) {
    return Reason::kContextFull;
  }
  return std::nullopt;
}

std::shared_ptr<Life> Oracle::Accept(Request& request) {
  const Append& header = request.header;
  EXPECT_EQ(WhyNotAppend(request), std::nullopt) << "accepted " << header.request_id;
  std::shared_ptr<Life> life = ledger_.FindLive(header.session);
  if (request.commit && request.waiters == 0) {
    EXPECT_TRUE(request.changes_nothing() && life != nullptr &&
                !life->WhyNotNext(header.epoch, header.position))
        << header.request_id << " would run twice";
  }
  if (life == nullptr) {
    life = Begin(header.session, header.request_id);
    life->opened_by = &request;
  }
  if (request.waiters++ == 0) {
    ++tally_[life->queue.empty() ? "append" : "pipelined append"];
    if (header.rewind > 0 && !life->queue.empty()) ++tally_["pipelined rewind"];
    life->queue.push_back(&request);
  } else {
    ++tally_[request.settings    ? "attach to a prompt"
             : header.rewind > 0 ? "attach to a rewind"
                                 : "attach"];
  }
  return life;
}

void Oracle::Submitted(const std::shared_ptr<RecordedCall>& call,
                       const std::vector<Request*>& requests) {
  for (size_t index = 0; index < requests.size(); ++index) {
    const AppendOutcome& outcome = call->outcomes[index];
    Request& request = *requests[index];
    // An open can make the scheduler drop work that has no room, in the middle of its message. An
    // append that is still waiting came after that. A refusal may have come before or after, so
    // only the drop is judged.
    const Life* earlier = Find(request.header.session);
    const bool refused = outcome.answer.refusal.has_value();
    if (requests.size() > 1 && earlier != nullptr && rig_.HasPages(earlier->key) &&
        (refused || !IsAnswered(outcome)) && JudgePending(earlier) > 0 && refused) {
      continue;
    }
    // An append that needs no job may be accepted and answered in one go.
    if (IsAnswered(outcome) && !outcome.times &&
        ReasonOf(outcome.answer) != Reason::kDeadlineExceeded) {
      JudgeAtOnce(request, outcome);
      continue;
    }
    const std::shared_ptr<Life> life = Accept(request);
    Await({.work = &request, .life = life, .judge = [this, life, call, &request, &outcome] {
             if (IsAnswered(outcome)) JudgeAnswer(*life, request, *call, outcome);
             return IsAnswered(outcome);
           }});
  }
}

void Oracle::JudgeAtOnce(const Request& request, const AppendOutcome& outcome) {
  const std::optional<Reason> reason = ReasonOf(outcome.answer);
  const std::optional<Reason> expected = WhyNotAppend(request);
  const Life* life = Find(request.header.session);
  if (IsLackOfRoom(reason, request.header.session)) {
    EXPECT_TRUE(expected || request.changes_nothing() || !request.commit)
        << "a retry of a commit needs no room";
  } else if (reason == Reason::kEarlierAppendFailed) {
    // A later append of its message has taken the last room that an earlier one could hope for.
    EXPECT_TRUE(rig_.HasPages(request.header.session) && !request.commit);
  } else if (expected) {
    EXPECT_EQ(reason, expected);
  } else if (reason) {
    EXPECT_EQ(reason, Reason::kReplyLost);
    EXPECT_TRUE(request.commit);
  } else {
    ++tally_["replay"];
    EXPECT_TRUE(outcome.replayed);
    ExpectResultOf(request, outcome);
  }
  if (request.commit && !expected && !request.header.open && request.header.epoch != life->epoch) {
    ++tally_[reason ? "retry from before a rewind, refused"
                    : "retry from before a rewind, replayed"];
  }
  if (reason && !failed_) {
    EXPECT_EQ(outcome.answer.position, life ? life->position : Position{});
    EXPECT_EQ(outcome.answer.epoch, life ? life->epoch : Epoch{});
  }
}

void Oracle::JudgeAnswer(Life& life, Request& request, const RecordedCall& call,
                         const AppendOutcome& outcome) {
  if (outcome.answer.refusal) {
    return JudgeLeaving(life, request, outcome.answer.refusal->reason, call.GoneAt(rig_.now));
  }
  --request.waiters;
  EXPECT_FALSE(failed_);
  const bool first_to_hear = IsQueued(life, request);
  EXPECT_EQ(outcome.times.has_value(), first_to_hear);
  if (first_to_hear) {
    ledger_.Commit(life, request, outcome.answer.epoch);
    life.last_active = rig_.now;
    if (life.ended) ++tally_["commit despite close"];
    if (call.GoneAt(rig_.now)) ++tally_["commit despite cancel"];
  }
  ExpectResultOf(request, outcome);
}

void Oracle::JudgeLeaving(Life& life, Request& request, Reason reason, bool caller_is_gone) {
  JudgeDrop(life, reason, caller_is_gone);
  if (--request.waiters > 0) {
    ++tally_["a caller leaves, another stays"];
    return;
  }
  if (life.generating == &request) life.generating = nullptr;
  if (std::erase(life.queue, &request) == 0) return;
  if (request.header.rewind > 0) ++tally_["failed rewind"];
  if (request.header.open) ledger_.Unopen(life);
}

void Oracle::Submitted(const std::shared_ptr<RecordedGeneration>& call, Request& request) {
  const Append& header = request.header;
  const Life* life = Find(header.session);
  const bool remembered = life != nullptr && life->generation == header.request_id;
  if (remembered && !WhyNotReach(header) && !IsQueued(*life, request)) {
    return JudgeResumption(call, request);
  }

  const std::optional<Reason> reason = call->answer ? ReasonOf(*call->answer) : std::nullopt;
  if (!call->answer || call->told_of_prompt || reason == Reason::kDeadlineExceeded) {
    const std::shared_ptr<Life> accepted = Accept(request);
    accepted->generating = &request;
    return Follow(accepted, call, request);
  }
  EXPECT_TRUE(call->tokens.empty());
  if (IsLackOfRoom(reason, header.session)) return;
  const std::optional<Reason> expected = WhyNotAppend(request);
  if (reason == Reason::kBadRequest) {
    EXPECT_EQ(request.end(), Position{}) << "it has a prompt";
  } else if (life == nullptr && call->skip_tokens > 0 && !failed_ && !header.refusal) {
    EXPECT_EQ(reason, ledger_.WhyGone(header.session));
  } else {
    EXPECT_EQ(reason, expected.value_or(Reason::kReplyLost));
    EXPECT_TRUE(expected || request.commit);
  }
}

void Oracle::JudgeResumption(const std::shared_ptr<RecordedGeneration>& call, Request& request) {
  const std::shared_ptr<Life> life = ledger_.FindLive(request.header.session);
  ASSERT_EQ(call->skip_tokens + call->tokens.size(), request.drawn.size());
  size_t judged = 0;
  JudgeTokens(*life, request, *call, judged);
  if (request.finish() != FinishReason::kUnfinished) {
    ++tally_["replayed generation"];
    return ExpectFinished(request, *call);
  }

  const std::optional<Reason> reason = call->answer ? ReasonOf(*call->answer) : std::nullopt;
  if (IsLackOfRoom(reason, life->key)) return;
  if (life->generating != &request) {
    const Position end = request.end() + std::ssize(request.drawn);
    if (const auto why = life->WhyNotNext(request.commit->answer.epoch, end)) {
      ++tally_["generation too late to resume"];
      EXPECT_EQ(reason, why);
      return;
    }
  }
  ++tally_[request.waiters++ > 0 ? "attach to a generation" : "resumed generation"];
  life->generating = &request;
  Follow(life, call, request);
}

void Oracle::Follow(const std::shared_ptr<Life>& life,
                    const std::shared_ptr<RecordedGeneration>& call, Request& request) {
  const auto judge = [this, life, call, &request, judged = size_t{0}]() mutable {
    const size_t commits = life->history.size();
    if (std::exchange(call->told_of_prompt, false)) ledger_.Commit(*life, request, life->epoch);
    JudgeTokens(*life, request, *call, judged);
    if (life->history.size() > commits) life->last_active = rig_.now;
    if (!call->answer) return false;
    if (const auto reason = ReasonOf(*call->answer)) {
      if (!IsQueued(*life, request)) ++tally_[absl::StrCat("generating, then ", NameOf(*reason))];
      JudgeLeaving(*life, request, *reason, call->GoneAt(rig_.now));
      return true;
    }
    ++tally_[call->finish == FinishReason::kStop     ? "stop token"
             : call->finish == FinishReason::kLength ? "length limit"
                                                     : "context limit"];
    ExpectFinished(request, *call);
    if (--request.waiters == 0) life->generating = nullptr;
    return true;
  };
  Await({.work = &request, .life = life, .judge = judge});
}

void Oracle::JudgeTokens(Life& life, Request& request, const RecordedGeneration& call,
                         size_t& judged) {
  if (judged == call.tokens.size()) return;
  for (; judged < call.tokens.size(); ++judged) {
    const size_t index = call.skip_tokens + judged;
    const SampledToken token =
        index == request.drawn.size() ? ledger_.Step(life, request) : request.drawn.at(index);
    EXPECT_EQ(call.tokens[judged].id, token.id);
    EXPECT_EQ(call.tokens[judged].log_probability, token.log_probability);
  }
  EXPECT_EQ(call.position, request.end() + call.skip_tokens + std::ssize(call.tokens));
}

}  // namespace rondo::test
