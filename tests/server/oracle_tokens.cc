// The oracle's rules for appends and generations.

#include <algorithm>
#include <utility>

#include "gtest/gtest.h"
#include "tests/server/oracle.h"

namespace rondo::test {
namespace {

bool IsAnswered(const AppendOutcome& outcome) { return outcome.answer.refusal || outcome.payload; }

bool IsQueued(const ExpectedSession& session, const Request& request) {
  return std::ranges::count(session.queue, &request) > 0;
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

// The refusals that apply to a new request and to a retry alike.
std::optional<Reason> Oracle::WhyNotEvenAsRetry(const Append& header) const {
  if (failed_) return Reason::kDeviceFailed;
  if (header.refusal) return header.refusal->reason;
  const ExpectedSession* session = Find(header.session);
  if (header.open) {
    if (header.rewind > 0 && session == nullptr) return Reason::kBeyondDraft;
    if (const auto why = ledger_.WhyNotOpen(header.session, header.request_id)) return why;
  }
  if (session == nullptr) return header.open ? std::nullopt : WhyNotFound(header.session);
  const bool crashed =
      session->crashed_epochs.contains(header.open ? session->first_epoch : header.epoch);
  return crashed ? std::optional(Reason::kRolledBack) : std::nullopt;
}

std::optional<Reason> Oracle::WhyNotAppend(const Request& request) const {
  const Append& header = request.header;
  if (const auto why = WhyNotEvenAsRetry(header)) return why;
  const ExpectedSession* session = Find(header.session);
  if (header.open) return std::nullopt;
  if ((request.waiters > 0 || request.commit) && session->epochs.contains(header.epoch)) {
    return std::nullopt;
  }
  if (const auto why = session->WhyNotNext(header.epoch, header.position, header.rewind))
    return why;
  const Position end = request.end() + (request.settings ? 1 : 0);
  const bool grows = request.settings || !request.tokens.empty();
  if (grows && request.max_context != Position{} && end > request.max_context) {
    return Reason::kContextFull;
  }
  return std::nullopt;
}

std::shared_ptr<ExpectedSession> Oracle::Accept(Request& request) {
  const Append& header = request.header;
  EXPECT_EQ(WhyNotAppend(request), std::nullopt) << "accepted " << header.request_id;
  std::shared_ptr<ExpectedSession> session = ledger_.FindLive(header.session);
  if (request.commit && request.waiters == 0) {
    EXPECT_TRUE(request.changes_nothing() && session != nullptr &&
                !session->WhyNotNext(header.epoch, header.position))
        << header.request_id << " would run twice";
  }
  if (session == nullptr) {
    session = Begin(header.session, header.request_id);
    session->opened_by = &request;
  }
  if (request.waiters++ == 0) {
    ++tally_[session->queue.empty() ? "append" : "pipelined append"];
    if (header.rewind > 0 && !session->queue.empty()) ++tally_["pipelined rewind"];
    session->queue.push_back(&request);
  } else {
    ++tally_[request.settings    ? "attach to a prompt"
             : header.rewind > 0 ? "attach to a rewind"
                                 : "attach"];
  }
  return session;
}

void Oracle::Submitted(const std::shared_ptr<RecordedCall>& call,
                       const std::vector<Request*>& requests) {
  for (size_t index = 0; index < requests.size(); ++index) {
    const AppendOutcome& outcome = call->outcomes[index];
    Request& request = *requests[index];
    // An open can make the scheduler drop work that has no room, in the middle of its message. An
    // append that is still waiting came after that. A refusal may have come before or after, so
    // only the drop is judged.
    const ExpectedSession* earlier = Find(request.header.session);
    const bool refused = outcome.answer.refusal.has_value();
    if (requests.size() > 1 && earlier != nullptr && (refused || !IsAnswered(outcome)) &&
        JudgePending(earlier) > 0 && refused) {
      continue;
    }
    // An append that needs no job may be accepted and answered in one go.
    if (IsAnswered(outcome) && !outcome.times &&
        ReasonOf(outcome.answer) != Reason::kDeadlineExceeded) {
      JudgeAtOnce(request, outcome);
      continue;
    }
    const std::shared_ptr<ExpectedSession> session = Accept(request);
    Await(
        {.work = &request, .session = session, .judge = [this, session, call, &request, &outcome] {
           if (IsAnswered(outcome)) JudgeAnswer(*session, request, *call, outcome);
           return IsAnswered(outcome);
         }});
  }
}

void Oracle::JudgeAtOnce(const Request& request, const AppendOutcome& outcome) {
  const std::optional<Reason> reason = ReasonOf(outcome.answer);
  const std::optional<Reason> expected = WhyNotAppend(request);
  const ExpectedSession* session = Find(request.header.session);
  if (IsLackOfRoom(reason, request.header.session)) {
    EXPECT_TRUE(expected || request.changes_nothing() || !request.commit)
        << "a retry of a commit needs no room";
  } else if (reason == Reason::kEarlierAppendFailed) {
    // A later append of its message has taken the pages that an earlier one needed.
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
  if (request.commit && !expected && !request.header.open &&
      request.header.epoch != session->epoch) {
    ++tally_[reason ? "retry from before a rewind, refused"
                    : "retry from before a rewind, replayed"];
  }
  if (reason && !failed_) {
    EXPECT_EQ(outcome.answer.position, session ? session->position : Position{});
    EXPECT_EQ(outcome.answer.epoch, session ? session->epoch : Epoch{});
  }
}

void Oracle::JudgeAnswer(ExpectedSession& session, Request& request, const RecordedCall& call,
                         const AppendOutcome& outcome) {
  if (outcome.answer.refusal) {
    return JudgeFailedCall(session, request, outcome.answer.refusal->reason, call.GoneAt(rig_.now));
  }
  --request.waiters;
  EXPECT_FALSE(failed_);
  const bool answered_first = IsQueued(session, request);
  EXPECT_EQ(outcome.times.has_value(), answered_first);
  if (answered_first) {
    ledger_.Commit(session, request, outcome.answer.epoch);
    session.last_active = rig_.now;
    if (session.ended) ++tally_["commit despite close"];
    if (call.GoneAt(rig_.now)) ++tally_["commit despite cancel"];
  }
  ExpectResultOf(request, outcome);
}

void Oracle::JudgeFailedCall(ExpectedSession& session, Request& request, Reason reason,
                             bool caller_is_gone) {
  JudgeDrop(session, reason, caller_is_gone);
  if (--request.waiters > 0) {
    ++tally_["a caller leaves, another stays"];
    return;
  }
  if (session.generating == &request) session.generating = nullptr;
  if (std::erase(session.queue, &request) == 0) return;
  if (request.header.rewind > 0) ++tally_["failed rewind"];
  if (request.header.open) ledger_.UndoOpen(session);
}

void Oracle::Submitted(const std::shared_ptr<RecordedGeneration>& call, Request& request) {
  const Append& header = request.header;
  const ExpectedSession* session = Find(header.session);
  const bool remembered = session != nullptr && session->generation == header.request_id;
  if (remembered && !WhyNotEvenAsRetry(header) && !IsQueued(*session, request)) {
    return JudgeResumption(call, request);
  }

  const std::optional<Reason> reason = call->answer ? ReasonOf(*call->answer) : std::nullopt;
  if (!call->answer || call->prompt_committed || reason == Reason::kDeadlineExceeded) {
    const std::shared_ptr<ExpectedSession> accepted = Accept(request);
    accepted->generating = &request;
    return Follow(accepted, call, request);
  }
  EXPECT_TRUE(call->tokens.empty());
  if (IsLackOfRoom(reason, header.session)) return;
  const std::optional<Reason> expected = WhyNotAppend(request);
  if (reason == Reason::kBadRequest) {
    EXPECT_EQ(request.end(), Position{}) << "it has a prompt";
  } else if (reason == Reason::kEarlierAppendFailed) {
    // The scheduler has just found that the work ahead of it lacks room.
    EXPECT_TRUE(rig_.HasPages(header.session) && session != nullptr && session->calls > 0);
  } else if (session == nullptr && call->skip_tokens > 0 && !failed_ && !header.refusal) {
    EXPECT_EQ(reason, ledger_.WhyGone(header.session));
  } else {
    EXPECT_EQ(reason, expected.value_or(Reason::kReplyLost));
    EXPECT_TRUE(expected || request.commit);
  }
}

void Oracle::JudgeResumption(const std::shared_ptr<RecordedGeneration>& call, Request& request) {
  const std::shared_ptr<ExpectedSession> session = ledger_.FindLive(request.header.session);
  ASSERT_EQ(call->skip_tokens + call->tokens.size(), request.drawn.size());
  size_t judged = 0;
  JudgeTokens(*session, request, *call, judged);
  if (request.finish() != FinishReason::kUnfinished) {
    ++tally_["replayed generation"];
    return ExpectFinished(request, *call);
  }

  const std::optional<Reason> reason = call->answer ? ReasonOf(*call->answer) : std::nullopt;
  if (IsLackOfRoom(reason, session->key)) return;
  if (session->generating != &request) {
    const Position end = request.end() + std::ssize(request.drawn);
    if (const auto why = session->WhyNotNext(request.commit->answer.epoch, end)) {
      ++tally_["generation too late to resume"];
      EXPECT_EQ(reason, why);
      return;
    }
  }
  ++tally_[request.waiters++ > 0 ? "attach to a generation" : "resumed generation"];
  session->generating = &request;
  Follow(session, call, request);
}

void Oracle::Follow(const std::shared_ptr<ExpectedSession>& session,
                    const std::shared_ptr<RecordedGeneration>& call, Request& request) {
  const auto judge = [this, session, call, &request, judged = size_t{0}]() mutable {
    const size_t commits = session->history.size();
    if (std::exchange(call->prompt_committed, false))
      ledger_.Commit(*session, request, session->epoch);
    JudgeTokens(*session, request, *call, judged);
    if (session->history.size() > commits) session->last_active = rig_.now;
    if (!call->answer) return false;
    if (const auto reason = ReasonOf(*call->answer)) {
      if (!IsQueued(*session, request))
        ++tally_[absl::StrCat("generating, then ", NameOf(*reason))];
      JudgeFailedCall(*session, request, *reason, call->GoneAt(rig_.now));
      return true;
    }
    ++tally_[call->finish == FinishReason::kStop     ? "stop token"
             : call->finish == FinishReason::kLength ? "length limit"
                                                     : "context limit"];
    ExpectFinished(request, *call);
    if (--request.waiters == 0) session->generating = nullptr;
    return true;
  };
  Await({.work = &request, .session = session, .judge = judge});
}

void Oracle::JudgeTokens(ExpectedSession& session, Request& request, const RecordedGeneration& call,
                         size_t& judged) {
  if (judged == call.tokens.size()) return;
  for (; judged < call.tokens.size(); ++judged) {
    const size_t index = call.skip_tokens + judged;
    const SampledToken token =
        index == request.drawn.size() ? ledger_.Step(session, request) : request.drawn.at(index);
    EXPECT_EQ(call.tokens[judged].id, token.id);
    EXPECT_EQ(call.tokens[judged].log_probability, token.log_probability);
  }
  EXPECT_EQ(call.position, request.end() + call.skip_tokens + std::ssize(call.tokens));
}

}  // namespace rondo::test
