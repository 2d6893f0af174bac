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

void ExpectResultOf(const Request& request, const AppendOutcome& outcome) {
  ASSERT_TRUE(request.commit) << request.header.request_id << " never committed";
  EXPECT_EQ(ReadWords(*outcome.payload), request.commit->output);
  EXPECT_EQ(outcome.answer.epoch, request.commit->answer.epoch);
  EXPECT_EQ(outcome.answer.position, request.commit->answer.position);
  EXPECT_EQ(outcome.answer.rewindable_tokens, request.commit->answer.rewindable_tokens);
}

}  // namespace

Position Oracle::Life::NextPosition() const {
  return queue.empty() ? position : queue.back()->end();
}

int64_t Oracle::Life::NextRewindable() const {
  int64_t rewindable = std::ssize(undo);
  for (const Request* request : queue) {
    rewindable -= request->header.rewind;
    if (!request->tokens.empty())
      rewindable = request->header.draft ? std::ssize(request->tokens) : 0;
  }
  return rewindable;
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
  if (header.open) {
    if (header.rewind > 0 && Find(header.session) == nullptr) return Reason::kBeyondDraft;
    return WhyNotOpen(header.session, header.request_id);
  }
  const Life* life = Find(header.session);
  if (life == nullptr) return WhyGone(header.session);
  const bool retry = request.waiters > 0 || request.commit;
  return retry && life->epochs.contains(header.epoch) ? std::nullopt : WhyNotNext(*life, header);
}

std::optional<Reason> Oracle::WhyNotNext(const Life& life, const Append& header) {
  const auto rewinds = [](const Request* queued) { return queued->header.rewind > 0; };
  if (header.epoch != life.epoch || std::ranges::any_of(life.queue, rewinds)) {
    return Reason::kWrongEpoch;
  }
  if (header.position != life.NextPosition()) return Reason::kWrongPosition;
  if (header.rewind > life.NextRewindable()) return Reason::kBeyondDraft;
  return std::nullopt;
}

std::shared_ptr<Oracle::Life> Oracle::Begin(const SessionKey& key, const std::string& request_id) {
  auto& lives = lives_[key];
  const Epoch epoch = rig_.scheduler.Describe(key).epoch;
  EXPECT_TRUE(used_epochs_.insert(epoch).second) << "an epoch came back";
  ++tally_[lives.empty() ? "open" : "reopen"];
  return lives.emplace_back(std::make_shared<Life>(Life{
      .epoch = epoch, .epochs = {epoch}, .opening_request = request_id, .last_active = rig_.now}));
}

void Oracle::Submitted(const std::shared_ptr<RecordedCall>& call,
                       const std::vector<Request*>& requests) {
  for (size_t index = 0; index < requests.size(); ++index) {
    const AppendOutcome& outcome = call->outcomes[index];
    if (!IsAnswered(outcome)) {
      Accept(call, index, *requests[index]);
    } else if (outcome.times || ReasonOf(outcome.answer) == Reason::kDeadlineExceeded) {
      // It was accepted, and needed no job.
      ASSERT_THAT(requests[index]->tokens, testing::IsEmpty());
      ASSERT_NO_FATAL_FAILURE(Accept(call, index, *requests[index]));
      JudgeAnswer(appends_.back());
      appends_.pop_back();
    } else {
      JudgeAtOnce(*requests[index], outcome);
    }
  }
}

void Oracle::Accept(const std::shared_ptr<RecordedCall>& call, size_t index, Request& request) {
  ASSERT_EQ(WhyNotAppend(request), std::nullopt) << "accepted " << request.header.request_id;
  std::shared_ptr<Life> life = FindLive(request.header.session);
  if (request.commit && request.waiters == 0) {
    ASSERT_TRUE(request.changes_nothing()) << request.header.request_id << " would run twice";
    ASSERT_NE(life, nullptr);
    ASSERT_EQ(WhyNotNext(*life, request.header), std::nullopt);
  }
  if (life == nullptr) life = Begin(request.header.session, request.header.request_id);
  if (request.waiters++ == 0) {
    ++tally_[life->queue.empty() ? "append" : "pipelined append"];
    if (request.header.rewind > 0 && !life->queue.empty()) ++tally_["pipelined rewind"];
    life->queue.push_back(&request);
  } else {
    ++tally_[request.header.rewind > 0 ? "attach to a rewind" : "attach"];
  }
  // A retry goes beside its original, since one event can commit an append and a rewind behind it.
  const auto latest =
      std::ranges::find(appends_.rbegin(), appends_.rend(), &request, &PendingAppend::request);
  appends_.insert(latest == appends_.rend() ? appends_.end() : latest.base(),
                  {call, index, &request, life});
}

void Oracle::JudgeAtOnce(const Request& request, const AppendOutcome& outcome) {
  const std::optional<Reason> reason = ReasonOf(outcome.answer);
  const std::optional<Reason> expected = WhyNotAppend(request);
  ++tally_[reason ? std::string(NameOf(*reason)) : "replay"];
  if (IsLackOfRoom(reason)) {
    EXPECT_TRUE(expected || request.changes_nothing() || !request.commit)
        << "a retry of a commit needs no room";
  } else if (expected) {
    EXPECT_EQ(reason, expected);
  } else if (reason) {
    EXPECT_EQ(reason, Reason::kReplyLost);
    EXPECT_TRUE(request.commit);
  } else {
    EXPECT_TRUE(outcome.replayed);
    ExpectResultOf(request, outcome);
  }
  if (request.commit && !expected && !request.header.open &&
      request.header.epoch != Find(request.header.session)->epoch) {
    ++tally_[reason ? "retry from before a rewind, refused"
                    : "retry from before a rewind, replayed"];
  }
  if (reason && !failed_) {
    const Life* life = Find(request.header.session);
    EXPECT_EQ(outcome.answer.position, life ? life->position : Position{});
    EXPECT_EQ(outcome.answer.epoch, life ? life->epoch : Epoch{});
  }
}

void Oracle::JudgeAnswer(const PendingAppend& pending) {
  const AppendOutcome& outcome = pending.call->outcomes[pending.index];
  --pending.request->waiters;
  pending.life->last_active = rig_.now;
  if (outcome.answer.refusal) {
    JudgeFailure(pending, outcome.answer.refusal->reason);
  } else {
    JudgeCommit(pending, outcome);
  }
}

void Oracle::Apply(Life& life, Request& request, Epoch next_epoch) {
  const Append& header = request.header;
  const bool decode = PhaseOf(std::ssize(request.tokens)) == Phase::kDecode;
  const std::string kind = request.tokens.empty() ? "no tokens" : decode ? "decode" : "prefill";
  ++tally_[header.draft ? "draft" : kind];
  if (life.rewound) ++tally_[absl::StrCat(header.rewind > 0 ? "rewind" : kind, " after a rewind")];

  EXPECT_EQ(life.position, header.position);
  if (header.rewind > 0) {
    ++tally_[absl::StrCat("rewind with ", kind)];
    ASSERT_LE(header.rewind, std::ssize(life.undo));
    life.state = life.undo[life.undo.size() - header.rewind];
    life.undo.resize(life.undo.size() - header.rewind);
    life.rewound = true;
    EXPECT_TRUE(used_epochs_.insert(next_epoch).second) << "a rewind needs a new epoch";
    life.epochs.insert(life.epoch = next_epoch);
  }

  if (!request.tokens.empty()) {
    life.undo.clear();
    life.rewound = false;
  }
  Words output;
  for (const uint64_t token : request.tokens) {
    if (header.draft) life.undo.push_back(life.state);
    output.push_back(AdvanceHash(life.state, {token}).front());
  }
  life.position = request.end();
  request.commit = {.output = std::move(output),
                    .answer = {.epoch = life.epoch,
                               .position = life.position,
                               .rewindable_tokens = std::ssize(life.undo)}};
}

void Oracle::JudgeCommit(const PendingAppend& pending, const AppendOutcome& outcome) {
  Request& request = *pending.request;
  Life& life = *pending.life;
  EXPECT_FALSE(failed_);
  const bool first_to_hear = std::ranges::count(life.queue, &request) > 0;
  EXPECT_EQ(outcome.times.has_value(), first_to_hear);
  if (first_to_hear) {
    ASSERT_EQ(life.queue.front(), &request) << "committed out of order";
    life.queue.pop_front();
    Apply(life, request, outcome.answer.epoch);
    if (life.ended) ++tally_["commit despite close"];
    if (pending.call->GoneAt(rig_.now)) ++tally_["commit despite cancel"];
  }
  ExpectResultOf(request, outcome);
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
  if (request.header.rewind > 0) ++tally_["failed rewind"];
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
  ++tally_[life.rewound ? "export after a rewind" : "export"];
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
  } else if (epoch != Epoch{} && !life->epochs.contains(epoch)) {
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
    EXPECT_EQ(answer.rewindable_tokens, std::ssize(life->undo));
    int64_t queued_tokens = 0;
    for (const Request* request : life->queue) queued_tokens += std::ssize(request->tokens);
    EXPECT_EQ(answer.queued_tokens, queued_tokens);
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
  const auto judge_exports = [this](bool refused) {
    std::erase_if(exports_, [&](const PendingExport& pending) {
      const std::optional<Answer>& answer = pending.result->answer;
      const bool due = answer && answer->refusal.has_value() == refused;
      if (due) JudgeExport(pending);
      return due;
    });
  };
  // Causes first. In one event an export's end can commit a rewind, or a failed open end an export.
  judge_exports(/*refused=*/false);
  std::erase_if(appends_, [this](const PendingAppend& pending) {
    const bool answered = IsAnswered(pending.call->outcomes[pending.index]);
    if (answered) JudgeAnswer(pending);
    return answered;
  });
  judge_exports(/*refused=*/true);
  if (failed_) return;
  for (const auto& [key, lives] : lives_) JudgeSession(key);
}

}  // namespace rondo::test
