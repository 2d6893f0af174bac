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

Position Life::NextPosition() const { return queue.empty() ? position : queue.back()->end(); }

int64_t Life::NextRewindable() const {
  int64_t rewindable = std::ssize(undo);
  for (const Request* request : queue) {
    rewindable -= request->header.rewind;
    if (!request->tokens.empty()) {
      rewindable = request->header.draft ? std::ssize(request->tokens) : 0;
    }
  }
  return rewindable;
}

std::optional<Reason> Life::WhyNotIn(Epoch named) const {
  if (named == epoch) return std::nullopt;
  return crashed_epochs.contains(named) ? Reason::kRolledBack : Reason::kWrongEpoch;
}

std::optional<Reason> Life::WhyNotNext(Epoch named, Position expected, int64_t rewind) const {
  if (const auto why = WhyNotIn(named)) return why;
  if (generating != nullptr) return Reason::kGenerating;
  const auto rewinds = [](const Request* queued) { return queued->header.rewind > 0; };
  if (std::ranges::any_of(queue, rewinds)) return Reason::kWrongEpoch;
  if (expected != NextPosition()) return Reason::kWrongPosition;
  if (rewind > NextRewindable()) return Reason::kBeyondDraft;
  return std::nullopt;
}

std::shared_ptr<Life> Ledger::FindLatest(const SessionKey& key) const {
  const auto found = lives_.find(key);
  return found == lives_.end() || found->second.empty() ? nullptr : found->second.back();
}

std::shared_ptr<Life> Ledger::FindLive(const SessionKey& key) const {
  std::shared_ptr<Life> life = FindLatest(key);
  return life == nullptr || life->ended ? nullptr : life;
}

int64_t Ledger::CountLive(const std::string& owner) const {
  return std::ranges::count_if(
      keys_, [&](const SessionKey& key) { return key.owner == owner && FindLive(key); });
}

Reason Ledger::WhyGone(const SessionKey& key) const {
  const std::shared_ptr<Life> life = FindLatest(key);
  return life == nullptr ? Reason::kUnknownSession : life->ended.value();
}

std::optional<Reason> Ledger::WhyNotOpen(const SessionKey& key,
                                         const std::string& request_id) const {
  const std::shared_ptr<Life> latest = FindLatest(key);
  if (latest == nullptr) return std::nullopt;
  if (latest->ended == Reason::kSessionLost) return latest->ended;
  if (!latest->ended && latest->opening_request != request_id) return Reason::kSessionExists;
  for (const auto& life : lives_.at(key)) {
    if (life->opening_request == request_id) return life->ended;
  }
  return std::nullopt;
}

std::shared_ptr<Life> Ledger::Begin(const SessionKey& key, const std::string& request_id,
                                    Epoch epoch) {
  if (!lives_.contains(key)) keys_.push_back(key);
  auto& lives = lives_[key];
  ++tally_[lives.empty() ? "open" : "reopen"];
  const auto life = lives.emplace_back(std::make_shared<Life>());
  life->key = key;
  life->opening_request = request_id;
  life->first_epoch = epoch;
  EnterEpoch(*life, epoch);
  return life;
}

void Ledger::Unopen(Life& life) {
  if (life.ended) return;
  life.ended = Reason::kUnknownSession;
  lives_[life.key].pop_back();
  ++tally_["failed open"];
}

void Ledger::EnterEpoch(Life& life, Epoch epoch) {
  EXPECT_TRUE(used_epochs_.insert(epoch).second) << "an epoch came back";
  life.epochs.insert(life.epoch = epoch);
}

void Ledger::Commit(Life& life, Request& request, Epoch next_epoch) {
  const Append& header = request.header;
  const bool decode = PhaseOf(std::ssize(request.tokens)) == Phase::kDecode;
  const std::string kind = request.tokens.empty() ? "no tokens" : decode ? "decode" : "prefill";
  ++tally_[header.draft ? "draft" : kind];
  if (life.rewound) ++tally_[absl::StrCat(header.rewind > 0 ? "rewind" : kind, " after a rewind")];

  const auto crosses_page = [&](int64_t tokens) {
    return request.max_context != Position{} &&
           Number(life.position) / kPageTokens != Number(life.position + tokens) / kPageTokens;
  };
  if (header.draft && crosses_page(std::ssize(request.tokens)))
    ++tally_["draft across a page's end"];

  ASSERT_TRUE(!life.queue.empty() && life.queue.front() == &request) << "committed out of order";
  life.queue.pop_front();
  EXPECT_EQ(life.position, header.position);
  if (header.rewind > 0) {
    ++tally_[absl::StrCat("rewind with ", kind)];
    if (!decode && crosses_page(-header.rewind))
      ++tally_["prefill after a rewind across a page's end"];
    ASSERT_LE(header.rewind, std::ssize(life.undo));
    life.state = life.undo[life.undo.size() - header.rewind];
    life.undo.resize(life.undo.size() - header.rewind);
    life.rewound = true;
    EnterEpoch(life, next_epoch);
  }

  if (!request.tokens.empty()) {
    life.undo.clear();
    life.rewound = false;
  }
  Words outputs;
  for (const uint64_t token : request.tokens) {
    if (header.draft) life.undo.push_back(life.state);
    outputs.push_back(AdvanceHash(life.state, {token}).front());
  }
  life.position = request.end();
  if (request.settings) {
    life.generation = header.request_id;
    life.drawn = 0;
  }
  life.rolled_back = false;
  life.history.push_back(life);
  request.commit = {.output = ReadoutOf(outputs, header.readout),
                    .answer = {.epoch = life.epoch,
                               .position = life.position,
                               .rewindable_tokens = std::ssize(life.undo)}};
}

SampledToken Ledger::Step(Life& life, Request& request) {
  ++tally_[life.rewound ? "step after a rewind" : "step"];
  EXPECT_EQ(request.finish(), FinishReason::kUnfinished) << "a token too many";
  EXPECT_EQ(life.position, request.end() + std::ssize(request.drawn));
  const SampledToken token =
      DrawToken(life.state, life.position, request.settings->sampling, request.settings->seed);
  AdvanceHash(life.state, {static_cast<uint64_t>(token.id)});
  life.position = life.position + 1;
  life.undo.clear();
  life.rewound = life.rolled_back = false;
  ++life.drawn;
  life.history.push_back(life);
  return request.drawn.emplace_back(token);
}

std::vector<Life*> Ledger::Restart(FakeDisk& disk, bool after_clean_stop) {
  std::vector<Life*> resumed;
  for (auto& [key, lives] : lives_) {
    const std::shared_ptr<Life> life = FindLatest(key);
    const FakeDisk::File* file = disk.Find(key);
    const bool survives = file != nullptr && !file->damage_shows_at_start;
    if (file == nullptr && life != nullptr && !life->ended) {
      EXPECT_FALSE(after_clean_stop || life->must_survive)
          << "session " << key.id << " has no file";
      ++tally_["never saved"];
    }
    // A session that never had a state leaves no tombstone, so its request can open another.
    std::erase_if(lives, [&](const std::shared_ptr<Life>& each) {
      if (each->ended && !each->opening_request.empty()) each->tombstone = each->ended;
      if (!each->tombstone && !each->history.empty()) each->tombstone = Reason::kSessionLost;
      if (survives && each == life) return true;
      if (each->tombstone) each->ended = each->tombstone;
      if (each->tombstone || each->ended == Reason::kSessionClosed) return false;
      if (each->opened_by != nullptr) {
        each->opened_by->commit.reset();
        each->opened_by->drawn.clear();
      }
      return true;
    });
    if (file == nullptr) continue;
    EXPECT_TRUE(life != nullptr && !life->close_acknowledged) << "a file outlived its close";
    if (!survives || life == nullptr) {
      ++tally_["lost at the start"];
      if (!lives.empty() && lives.back()->ended == Reason::kSessionLost) continue;
      lives.push_back(std::make_shared<Life>());
      lives.back()->ended = Reason::kSessionLost;
      continue;
    }
    lives.push_back(life);
    Restore(*life, *file, after_clean_stop);
    if (!file->current) resumed.push_back(life.get());
  }
  return resumed;
}

void Ledger::Restore(Life& life, const FakeDisk::File& file, bool after_clean_stop) {
  const SessionRecord& record = file.header.record;
  ASSERT_EQ(record.first_epoch, life.first_epoch) << "an earlier session took a later one's place";
  const auto saved = std::find_if(life.history.rbegin(), life.history.rend(), [&](const Moment& m) {
    return m.position == file.header.position && m.state == file.state.back() &&
           std::ssize(m.undo) == file.header.draft_tokens &&
           m.generation == (record.generation ? record.generation->request_id : "");
  });
  ASSERT_TRUE(saved != life.history.rend()) << "a file holds no state since the last save";
  if (after_clean_stop) {
    EXPECT_TRUE(!life.ended && saved == life.history.rbegin() && record.kept == life.kept);
  }
  ++tally_[saved != life.history.rbegin() ? "fell back"
           : file.current                 ? "came back as it was"
                                          : "came back in a new epoch"];
  const Epoch epoch = life.epoch;
  static_cast<Moment&>(life) = *saved;
  life.epoch = epoch;
  life.history = {life};
  life.must_survive = true;
  life.kept = record.kept;
  life.rolled_back = !file.current || life.resumed == std::pair(life.epoch, life.position);
  if (!file.current) life.crashed_epochs = life.epochs;
  life.queue.clear();
  life.generating = nullptr;
  life.calls = 0;
  life.ended.reset();
}

}  // namespace rondo::test
