#include "tests/server/ledger.h"

#include <algorithm>
#include <utility>

#include "gtest/gtest.h"
#include "server/core/sessions/generator.h"

namespace rondo::test {

FinishReason Request::finish() const {
  if (!drawn.empty() && std::ranges::count(settings->stop_ids, drawn.back().id) > 0) {
    return FinishReason::kStop;
  }
  if (std::ssize(drawn) == settings->max_tokens) return FinishReason::kLength;
  return end() + std::ssize(drawn) == max_context ? FinishReason::kContextFull
                                                  : FinishReason::kUnfinished;
}

Position ExpectedSession::NextPosition() const {
  return queue.empty() ? position : queue.back()->end();
}

int64_t ExpectedSession::NextRewindable() const {
  int64_t rewindable = std::ssize(undo);
  for (const Request* request : queue) {
    rewindable -= request->header.rewind;
    if (!request->tokens.empty()) {
      rewindable = request->header.draft ? std::ssize(request->tokens) : 0;
    }
  }
  return rewindable;
}

std::optional<Reason> ExpectedSession::WhyNotInEpoch(Epoch named) const {
  if (named == epoch) return std::nullopt;
  return crashed_epochs.contains(named) ? Reason::kRolledBack : Reason::kWrongEpoch;
}

std::optional<Reason> ExpectedSession::WhyNotNext(Epoch named, Position expected,
                                                  int64_t rewind) const {
  if (const auto why = WhyNotInEpoch(named)) return why;
  if (generating != nullptr) return Reason::kGenerating;
  const auto rewinds = [](const Request* queued) { return queued->header.rewind > 0; };
  if (std::ranges::any_of(queue, rewinds)) return Reason::kWrongEpoch;
  if (expected != NextPosition()) return Reason::kWrongPosition;
  if (rewind > NextRewindable()) return Reason::kBeyondDraft;
  return std::nullopt;
}

std::shared_ptr<ExpectedSession> Ledger::FindLatest(const SessionKey& key) const {
  const auto found = sessions_.find(key);
  return found == sessions_.end() || found->second.empty() ? nullptr : found->second.back();
}

std::shared_ptr<ExpectedSession> Ledger::FindLive(const SessionKey& key) const {
  std::shared_ptr<ExpectedSession> session = FindLatest(key);
  return session == nullptr || session->ended ? nullptr : session;
}

int64_t Ledger::CountLive(const std::string& owner) const {
  return std::ranges::count_if(
      keys_, [&](const SessionKey& key) { return key.owner == owner && FindLive(key); });
}

Reason Ledger::WhyGone(const SessionKey& key) const {
  const std::shared_ptr<ExpectedSession> session = FindLatest(key);
  return session == nullptr ? Reason::kUnknownSession : session->ended.value();
}

std::optional<Reason> Ledger::WhyNotOpen(const SessionKey& key,
                                         const std::string& request_id) const {
  const std::shared_ptr<ExpectedSession> latest = FindLatest(key);
  if (latest == nullptr) return std::nullopt;
  if (latest->ended == Reason::kSessionLost) return latest->ended;
  if (!latest->ended && latest->opening_request != request_id) return Reason::kSessionExists;
  for (const auto& session : sessions_.at(key)) {
    if (session->opening_request == request_id) return session->ended;
  }
  return std::nullopt;
}

std::shared_ptr<ExpectedSession> Ledger::Begin(const SessionKey& key, const std::string& request_id,
                                               Epoch epoch) {
  if (!sessions_.contains(key)) keys_.push_back(key);
  auto& sessions = sessions_[key];
  ++tally_[sessions.empty() ? "open" : "reopen"];
  const auto session = sessions.emplace_back(std::make_shared<ExpectedSession>());
  session->key = key;
  session->opening_request = request_id;
  session->first_epoch = epoch;
  EnterEpoch(*session, epoch);
  return session;
}

void Ledger::UndoOpen(ExpectedSession& session) {
  if (session.ended) return;
  session.ended = Reason::kUnknownSession;
  sessions_[session.key].pop_back();
  ++tally_["failed open"];
}

void Ledger::EnterEpoch(ExpectedSession& session, Epoch epoch) {
  EXPECT_TRUE(used_epochs_.insert(epoch).second) << "an epoch was used twice";
  session.epochs.insert(session.epoch = epoch);
}

void Ledger::Commit(ExpectedSession& session, Request& request, Epoch next_epoch) {
  const Append& header = request.header;
  const bool decode = PhaseOf(std::ssize(request.tokens)) == Phase::kDecode;
  const std::string kind = request.tokens.empty() ? "no tokens" : decode ? "decode" : "prefill";
  ++tally_[header.draft ? "draft" : kind];
  if (session.rewound)
    ++tally_[absl::StrCat(header.rewind > 0 ? "rewind" : kind, " after a rewind")];

  const auto crosses_page = [&](int64_t tokens) {
    return request.max_context != Position{} && Number(session.position) / kPageTokens !=
                                                    Number(session.position + tokens) / kPageTokens;
  };
  if (header.draft && crosses_page(std::ssize(request.tokens)))
    ++tally_["draft across a page's end"];

  ASSERT_TRUE(!session.queue.empty() && session.queue.front() == &request)
      << "committed out of order";
  session.queue.pop_front();
  EXPECT_EQ(session.position, header.position);
  if (header.rewind > 0) {
    ++tally_[absl::StrCat("rewind with ", kind)];
    if (!decode && crosses_page(-header.rewind))
      ++tally_["prefill after a rewind across a page's end"];
    ASSERT_LE(header.rewind, std::ssize(session.undo));
    session.state = session.undo[session.undo.size() - header.rewind];
    session.undo.resize(session.undo.size() - header.rewind);
    session.rewound = true;
    EnterEpoch(session, next_epoch);
  }

  if (!request.tokens.empty()) {
    session.undo.clear();
    session.rewound = false;
  }
  Words outputs;
  for (const uint64_t token : request.tokens) {
    if (header.draft) session.undo.push_back(session.state);
    outputs.push_back(AdvanceHash(session.state, {token}).front());
  }
  session.position = request.end();
  if (request.settings) {
    session.generation = header.request_id;
    session.drawn = 0;
  }
  session.rolled_back = false;
  session.history.push_back(session);
  request.commit = {.output = ReadoutOf(outputs, header.readout),
                    .answer = {.epoch = session.epoch,
                               .position = session.position,
                               .rewindable_tokens = std::ssize(session.undo)}};
}

SampledToken Ledger::Step(ExpectedSession& session, Request& request) {
  ++tally_[session.rewound ? "step after a rewind" : "step"];
  EXPECT_EQ(request.finish(), FinishReason::kUnfinished) << "a token too many";
  EXPECT_EQ(session.position, request.end() + std::ssize(request.drawn));
  const SampledToken token = DrawToken(session.state, session.position, request.settings->sampling,
                                       request.settings->seed);
  AdvanceHash(session.state, {static_cast<uint64_t>(token.id)});
  session.position = session.position + 1;
  session.undo.clear();
  session.rewound = session.rolled_back = false;
  ++session.drawn;
  session.history.push_back(session);
  return request.drawn.emplace_back(token);
}

std::vector<ExpectedSession*> Ledger::Restart(FakeDisk& disk, bool after_clean_stop) {
  std::vector<ExpectedSession*> resumed;
  for (auto& [key, sessions] : sessions_) {
    const std::shared_ptr<ExpectedSession> session = FindLatest(key);
    const FakeDisk::File* file = disk.Find(key);
    const bool survives = file != nullptr && !file->damage_shows_at_start;
    if (file == nullptr && session != nullptr && !session->ended) {
      EXPECT_FALSE(after_clean_stop || session->must_survive)
          << "session " << key.id << " has no file";
      ++tally_["never saved"];
    }
    // A session that never had a state leaves no tombstone, so its request can open another.
    std::erase_if(sessions, [&](const std::shared_ptr<ExpectedSession>& each) {
      if (each->ended && !each->opening_request.empty()) each->tombstone = each->ended;
      if (!each->tombstone && !each->history.empty()) each->tombstone = Reason::kSessionLost;
      if (survives && each == session) return true;
      if (each->tombstone) each->ended = each->tombstone;
      if (each->tombstone || each->ended == Reason::kSessionClosed) return false;
      if (each->opened_by != nullptr) {
        each->opened_by->commit.reset();
        each->opened_by->drawn.clear();
      }
      return true;
    });
    if (file == nullptr) continue;
    EXPECT_TRUE(session != nullptr && !session->close_acknowledged) << "a file outlived its close";
    if (!survives || session == nullptr) {
      ++tally_["lost at the start"];
      if (!sessions.empty() && sessions.back()->ended == Reason::kSessionLost) continue;
      sessions.push_back(std::make_shared<ExpectedSession>());
      sessions.back()->ended = Reason::kSessionLost;
      continue;
    }
    sessions.push_back(session);
    Restore(*session, *file, after_clean_stop);
    if (!file->current) resumed.push_back(session.get());
  }
  return resumed;
}

void Ledger::Restore(ExpectedSession& session, const FakeDisk::File& file, bool after_clean_stop) {
  const SessionRecord& record = file.header.record;
  ASSERT_EQ(record.first_epoch, session.first_epoch) << "the file is an earlier session's";
  const auto saved =
      std::find_if(session.history.rbegin(), session.history.rend(), [&](const CommittedState& m) {
        return m.position == file.header.position && m.state == file.state.back() &&
               std::ssize(m.undo) == file.header.draft_tokens &&
               m.generation == (record.generation ? record.generation->request_id : "");
      });
  ASSERT_TRUE(saved != session.history.rend()) << "the file matches no commit since the last save";
  if (after_clean_stop) {
    EXPECT_TRUE(!session.ended && saved == session.history.rbegin() && record.kept == session.kept);
  }
  ++tally_[saved != session.history.rbegin() ? "fell back"
           : file.current                    ? "came back as it was"
                                             : "came back in a new epoch"];
  const Epoch epoch = session.epoch;
  static_cast<CommittedState&>(session) = *saved;
  session.epoch = epoch;
  session.history = {session};
  session.must_survive = true;
  session.kept = record.kept;
  session.rolled_back =
      !file.current || session.resumed == std::pair(session.epoch, session.position);
  if (!file.current) session.crashed_epochs = session.epochs;
  session.queue.clear();
  session.generating = nullptr;
  session.calls = 0;
  session.ended.reset();
}

}  // namespace rondo::test
