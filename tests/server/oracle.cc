#include "tests/server/oracle.h"

#include <algorithm>
#include <utility>

#include "gtest/gtest.h"

namespace rondo::test {

void Oracle::Await(Pending pending) {
  if (pending.judge()) return;
  ++pending.session->calls;
  const auto original =
      std::ranges::find(pending_.rbegin(), pending_.rend(), pending.work, &Pending::work);
  const bool is_retry = pending.work != nullptr && original != pending_.rend();
  pending_.insert(is_retry ? original.base() : pending_.end(), std::move(pending));
}

void Oracle::Await(const std::shared_ptr<ExpectedSession>& session,
                   const std::shared_ptr<Recorded>& result,
                   std::function<void(const Answer&)> judge) {
  Await({.session = session, .judge = [result, judge = std::move(judge)] {
           if (result->answer) judge(*result->answer);
           return result->answer.has_value();
         }});
}

std::shared_ptr<ExpectedSession> Oracle::Begin(const SessionKey& key,
                                               const std::string& request_id) {
  if (quotas_.contains(key.owner)) {
    EXPECT_LT(ledger_.CountLive(key.owner), quotas_.at(key.owner).max_sessions);
  }
  EXPECT_EQ(rig_.disk.Find(key), nullptr) << "an earlier session's file is still there";
  return ledger_.Begin(key, request_id, rig_.scheduler().Describe(key).epoch);
}

bool Oracle::IsLackOfRoom(std::optional<Reason> reason, const SessionKey& key) {
  if (reason) ++tally_[std::string(NameOf(*reason))];
  if (reason == Reason::kQuotaExceeded) {
    return ledger_.CountLive(key.owner) >= quotas_.at(key.owner).max_sessions;
  }
  return reason == Reason::kOverloaded || reason == Reason::kPoolFull ||
         (reason == Reason::kShuttingDown && stopping_) ||
         (reason == Reason::kDiskFailed && disk_has_failed_);
}

std::optional<Reason> Oracle::WhyNotFound(const SessionKey& key) const {
  if (failed_) return Reason::kDeviceFailed;
  return Find(key) != nullptr ? std::nullopt : std::optional(ledger_.WhyGone(key));
}

std::optional<Reason> Oracle::WhyNotEverInEpoch(const SessionKey& key, Epoch epoch) const {
  if (const auto why = WhyNotFound(key)) return why;
  const ExpectedSession& session = *Find(key);
  if (epoch == Epoch{} || (session.epochs.contains(epoch) && epoch <= session.epoch))
    return std::nullopt;
  return session.WhyNotInEpoch(epoch);
}

void Oracle::JudgeDrop(ExpectedSession& session, Reason reason, bool caller_is_gone) {
  ++tally_[absl::StrCat("queued, then ", NameOf(reason))];
  if (reason == Reason::kEarlierAppendFailed) return blamed_earlier_work_.push_back(&session);
  if (reason == Reason::kCancelled || reason == Reason::kDeadlineExceeded) {
    EXPECT_TRUE(caller_is_gone) << "failed a caller that was still waiting";
  } else if (reason == Reason::kDiskFailed) {
    EXPECT_TRUE(disk_just_failed_);
  } else if (reason == Reason::kShuttingDown) {
    EXPECT_TRUE(stopping_);
  } else if (reason == Reason::kPoolFull) {
    EXPECT_TRUE(rig_.HasPages(session.key) || session.history.empty())
        << "a state of a fixed size always has room, once its session has opened";
  } else if (reason != Reason::kDeviceFailed || !failed_) {
    EXPECT_EQ(reason, session.ended);
  }
  lost_work_.insert(&session);
}

void Oracle::Exported(const SessionKey& key, const std::shared_ptr<Recorded>& result) {
  if (result->answer) {
    const std::optional<Reason> reason = ReasonOf(*result->answer);
    EXPECT_NE(reason, Reason::kPoolFull) << "a session can always be restored";
    EXPECT_TRUE(reason && (IsLackOfRoom(reason, key) || reason == WhyNotFound(key)));
    return;
  }
  ASSERT_EQ(WhyNotFound(key), std::nullopt);
  const std::shared_ptr<ExpectedSession> session = ledger_.FindLive(key);
  Await(session, result, [this, session, result](const Answer& answer) {
    EXPECT_NE(ReasonOf(answer), Reason::kPoolFull) << "a session can always be restored";
    if (answer.refusal) return JudgeDrop(*session, answer.refusal->reason);
    ++tally_[session->rewound ? "export after a rewind" : "export"];
    EXPECT_EQ(answer.position, session->position);
    EXPECT_EQ(result->state, session->state);
  });
}

bool Oracle::JudgeRepeat(const SessionKey& key, const std::string& request_id,
                         const std::shared_ptr<Recorded>& result) {
  const std::optional<Reason> reason = result->answer ? ReasonOf(*result->answer) : std::nullopt;
  if (IsLackOfRoom(reason, key)) return true;
  if (const auto why = failed_ ? Reason::kDeviceFailed : ledger_.WhyNotOpen(key, request_id)) {
    EXPECT_EQ(reason, why);
    return true;
  }
  const std::shared_ptr<ExpectedSession> session = ledger_.FindLive(key);
  if (session == nullptr) return false;
  ++tally_[result->answer ? "repeated import or fork" : "attach to an import or fork"];
  Await(session, result, [session](const Answer& answer) {
    EXPECT_EQ(answer.refusal.has_value(), session->history.empty())
        << "the original request got another answer";
  });
  return true;
}

void Oracle::Imported(const Import& part, uint64_t state, const std::shared_ptr<Recorded>& result) {
  const std::optional<Reason> reason = result->answer ? ReasonOf(*result->answer) : std::nullopt;
  std::shared_ptr<ExpectedSession> session = ledger_.FindLive(part.session);
  const bool continues = !failed_ && session != nullptr && session->upload &&
                         session->opening_request == part.request_id;
  if (!failed_ && part.pages.first > 0 &&
      (session == nullptr || (continues && session->upload != part.upload))) {
    ++tally_["part of an import that has ended"];
    EXPECT_EQ(reason, Reason::kCancelled);
    return;
  }
  if (continues) {
    if (IsLackOfRoom(reason, part.session)) return;
    ++tally_[session->upload == part.upload ? "later part of an import" : "import taken over"];
  } else {
    if (JudgeRepeat(part.session, part.request_id, result)) return;
    session = Begin(part.session, part.request_id);
    session->position = part.position;
    session->state = state;
  }
  ASSERT_FALSE(result->answer);

  const bool is_last =
      part.pages.first + part.pages.count == rig_.ModelOf(part.session).PagesAt(part.position).held;
  session->upload = is_last ? std::nullopt : std::optional(part.upload);
  Await(session, result, [this, session, is_last](const Answer& answer) {
    if (answer.refusal) {
      JudgeDrop(*session, answer.refusal->reason, session->upload_aborted);
      return ledger_.UndoOpen(*session);
    }
    EXPECT_EQ(answer.position, session->position);
    if (!is_last) return;
    ++tally_["import"];
    session->history.push_back(*session);
  });
}

void Oracle::Aborted(const AbortImport& request) {
  const std::shared_ptr<ExpectedSession> session = ledger_.FindLive(request.session);
  if (session != nullptr && session->upload == request.upload) session->upload_aborted = true;
}

void Oracle::Forked(const Fork& request, const std::shared_ptr<Recorded>& result) {
  SessionKey key = request.parent;
  key.id = request.child_id;
  if (JudgeRepeat(key, request.request_id, result)) return;
  const std::shared_ptr<ExpectedSession> parent = ledger_.FindLive(request.parent);
  const std::optional<Reason> why = parent == nullptr
                                        ? ledger_.WhyGone(request.parent)
                                        : parent->WhyNotNext(request.epoch, request.position);
  const std::optional<Reason> reason = result->answer ? ReasonOf(*result->answer) : std::nullopt;
  // The child may take the pages that the parent's queued appends need, and so fail them.
  if (!why && reason == Reason::kEarlierAppendFailed && parent->calls > 0) return;
  ASSERT_EQ(reason, why);
  if (why) return;

  if (!parent->queue.empty()) ++tally_["fork behind appends"];
  if (rig_.scheduler().Describe(request.parent).tier != Tier::kDevice)
    ++tally_["fork of an offloaded parent"];
  const std::shared_ptr<ExpectedSession> child = Begin(key, request.request_id);
  child->position = request.position;
  Await(child, result, [this, parent, child](const Answer& answer) {
    parent->last_active = rig_.now;
    if (answer.refusal) {
      const Reason reason = answer.refusal->reason;
      const bool child_had_no_room = reason == Reason::kPoolFull && !rig_.HasPages(child->key);
      JudgeDrop(child->ended || child_had_no_room ? *child : *parent, reason);
      ++tally_["failed fork"];
      lost_work_.insert(child.get());
      return ledger_.UndoOpen(*child);
    }
    ++tally_[parent->rewound ? "fork after a rewind" : "fork"];
    EXPECT_EQ(parent->position, child->position);
    EXPECT_EQ(answer.position, child->position);
    EXPECT_EQ(answer.epoch, child->epoch);
    child->state = parent->state;
    child->history.push_back(*child);
  });
}

void Oracle::Saved(const SessionKey& key, Epoch epoch, const std::shared_ptr<Recorded>& result) {
  const std::optional<Reason> reason = result->answer ? ReasonOf(*result->answer) : std::nullopt;
  if (IsLackOfRoom(reason, key)) return;
  std::optional<Reason> why = WhyNotFound(key);
  if (!why && epoch != Epoch{}) why = Find(key)->WhyNotInEpoch(epoch);
  ASSERT_EQ(reason, why);
  if (why) return;
  const std::shared_ptr<ExpectedSession> session = ledger_.FindLive(key);
  Await(session, result, [this, session](const Answer& answer) {
    if (answer.refusal) return JudgeDrop(*session, answer.refusal->reason);
    ++tally_["save"];
    EXPECT_EQ(answer.saved_position, session->position);
    session->history = {*session};
    session->must_survive = true;
  });
}

void Oracle::Closed(const SessionKey& key, Epoch epoch, const std::shared_ptr<Recorded>& result) {
  std::optional<Reason> why = WhyNotEverInEpoch(key, epoch);
  if (why == Reason::kSessionClosed || why == Reason::kSessionLost) why.reset();
  if (why) {
    EXPECT_EQ(ReasonOf(result->answer.value()), why);
    return;
  }
  const std::shared_ptr<ExpectedSession> session = ledger_.FindLatest(key);
  ++tally_[session->ended == Reason::kSessionLost ? "close of a lost session" : "close"];
  session->ended = Reason::kSessionClosed;
  Await(session, result, [this, session, key](const Answer& answer) {
    if (answer.refusal) {
      ++tally_["failed close"];
      EXPECT_TRUE(IsLackOfRoom(answer.refusal->reason, key));
    } else {
      session->close_acknowledged = true;
      EXPECT_EQ(rig_.disk.Find(key), nullptr);
    }
  });
}

void Oracle::Kept(const Keep& request, const Answer& answer) {
  if (IsLackOfRoom(ReasonOf(answer), request.session)) return;
  ASSERT_EQ(ReasonOf(answer), WhyNotEverInEpoch(request.session, request.epoch));
  if (!answer.refusal) ledger_.FindLive(request.session)->kept = request.keep;
}

void Oracle::Restarted(bool after_clean_stop) {
  pending_.clear();
  failed_ = stopping_ = false;
  for (ExpectedSession* session : ledger_.Restart(rig_.disk, after_clean_stop)) {
    ledger_.EnterEpoch(*session, rig_.scheduler().Describe(session->key).epoch);
    session->resumed = {session->epoch, session->position};
  }
  for (const SessionKey& key : ledger_.keys()) {
    if (const std::shared_ptr<ExpectedSession> session = ledger_.FindLive(key))
      session->last_active = rig_.now;
  }
}

void Oracle::JudgeSession(const SessionKey& key) {
  const Answer answer = rig_.scheduler().Describe(key);
  const std::shared_ptr<ExpectedSession> session = ledger_.FindLive(key);
  ASSERT_EQ(ReasonOf(answer), WhyNotFound(key));
  if (session == nullptr) return;
  EXPECT_EQ(answer.epoch, session->epoch);
  EXPECT_EQ(answer.position, session->position);
  EXPECT_EQ(answer.rewindable_tokens, std::ssize(session->undo));
  EXPECT_EQ(answer.kept, session->kept);
  EXPECT_EQ(answer.generating, session->generating != nullptr);
  EXPECT_EQ(answer.rolled_back, session->rolled_back);
  int64_t queued_tokens = 0;
  for (const Request* request : session->queue) queued_tokens += std::ssize(request->tokens);
  EXPECT_EQ(answer.queued_tokens, queued_tokens);
  if (answer.tier != Tier::kDevice && !session->undo.empty()) ++tally_["a draft off the device"];

  const Generation latest = rig_.scheduler().LatestGeneration(key).value_or(Generation{});
  EXPECT_EQ(latest.request_id, session->generation);
  EXPECT_EQ(latest.tokens.size(), session->drawn);
}

size_t Oracle::JudgePending(const ExpectedSession* only) {
  return pending_.remove_if([this, only](const Pending& pending) {
    if ((only != nullptr && pending.session.get() != only) || !pending.judge()) return false;
    --pending.session->calls;
    const bool followed_tokens = pending.work != nullptr && pending.work->settings;
    if (!followed_tokens) pending.session->last_active = rig_.now;
    return true;
  });
}

void Oracle::Check() {
  // Expiry, a damaged file and an abandoned import end a session with no answer to report it.
  for (const SessionKey& key : ledger_.keys()) {
    const std::shared_ptr<ExpectedSession> session = ledger_.FindLive(key);
    if (session == nullptr) continue;
    const std::optional<Reason> reason = ReasonOf(rig_.scheduler().Describe(key));
    const bool has_state = !session->history.empty();  // Or the reason is an earlier session's.
    if (reason == Reason::kSessionExpired && has_state) {
      const int paused = session->generating != nullptr ? session->generating->waiters : 0;
      EXPECT_TRUE(!session->kept && session->queue.empty() && session->calls == paused)
          << "not idle";
      EXPECT_GE(rig_.now - session->last_active, rig_.limits.idle_timeout.value());
      session->ended = reason;
      ++tally_["expiry"];
    } else if (reason == Reason::kSessionLost && has_state) {
      EXPECT_TRUE(rig_.disk.Find(key)->damaged);
      session->ended = reason;
      ++tally_["lost"];
    } else if (reason && !failed_ && session->upload && (session->upload_aborted || stopping_)) {
      ++tally_[session->upload_aborted ? "aborted import" : "import cut off by a stop"];
      lost_work_.insert(session.get());
      ledger_.UndoOpen(*session);
    }
  }

  JudgePending();
  for (const ExpectedSession* session : std::exchange(blamed_earlier_work_, {}))
    EXPECT_TRUE(lost_work_.contains(session)) << "no earlier work has failed";
  lost_work_.clear();
  disk_just_failed_ = false;
  if (failed_) return;
  for (const SessionKey& key : ledger_.keys()) JudgeSession(key);
}

}  // namespace rondo::test
