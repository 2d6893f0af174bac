#include "server/core/batcher.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace rondo {
namespace {

void Join(std::deque<Session*>& line, Session& session) {
  line.push_back(&session);
  session.line = &line;
}

Session& PopFront(std::deque<Session*>& line) {
  Session& session = *line.front();
  line.pop_front();
  session.line = nullptr;
  return session;
}

}  // namespace

Batcher::Batcher(std::span<const ModelPlan> models, const Limits& limits,
                 std::vector<std::vector<Slot>> spares)
    : models_(models),
      limits_(limits),
      decode_{.lines = std::vector<Line>(models.size())},
      bulk_{.lines = std::vector<Line>(models.size() + 1)} {
  for (std::vector<Slot>& slots : spares) spares_.push_back({.free = std::move(slots)});
}

void Batcher::Add(Session& session) {
  const int model = session.key.model;
  const QueuedAppend* append = session.front_append();
  if (append == nullptr) return Join(bulk_.lines.back(), session);
  if (append->phase() == Phase::kDecode) return Join(decode_.lines[model], session);

  if (session.spare == kNoSlot) {
    Spares& spares = spares_[model];
    if (spares.free.empty()) return Join(spares.waiting, session);
    session.spare = spares.free.back();
    spares.free.pop_back();
  }
  Join(bulk_.lines[model], session);
}

void Batcher::Release(Session& session) {
  if (session.line != nullptr) std::erase(*std::exchange(session.line, nullptr), &session);
  if (session.spare == kNoSlot) return;
  Spares& spares = spares_[session.key.model];
  spares.free.push_back(std::exchange(session.spare, kNoSlot));
  if (!spares.waiting.empty()) Add(PopFront(spares.waiting));
}

std::optional<Batch> Batcher::Take(int bulk_lanes) {
  const bool bulk_may_run = bulk_lanes < std::max<int64_t>(1, limits_.lanes - 1);
  const std::optional<size_t> bulk = bulk_may_run ? bulk_.FindNext() : std::nullopt;
  const std::optional<size_t> decode = decode_.FindNext();

  if (bulk && (!decode || overtakes_ == kMaxOvertakes)) {
    overtakes_ = 0;
    return Batch{.bulk = true, .sessions = TakeFrom(bulk_, *bulk)};
  }
  if (!decode) return std::nullopt;
  if (bulk) ++overtakes_;
  return Batch{.bulk = false, .sessions = TakeFrom(decode_, *decode)};
}

int64_t Batcher::NextRunTokens(Session& session) const {
  const QueuedAppend& append = *session.front_append();
  const ModelPlan& model = models_[session.key.model];
  if (append.phase() == Phase::kDecode || append.tokens >= model.shortest_unsliced)
    return append.tokens;
  return std::min(append.tokens - append.tokens_done, model.slice_tokens);
}

std::vector<Session*> Batcher::TakeFrom(Rotation& rotation, size_t index) {
  rotation.turn = index + 1;
  Line& line = rotation.lines[index];
  if (index == models_.size()) return {&PopFront(line)};  // A transfer is a job by itself.

  const ModelPlan& model = models_[index];
  const int64_t max_sessions = std::min<int64_t>(std::ssize(line), limits_.max_batch_sessions);
  int64_t room = limits_.max_batch_bytes / (model.input_bytes + model.output_bytes);
  std::vector<Session*> sessions;
  sessions.reserve(max_sessions);
  while (std::ssize(sessions) < max_sessions) {
    room -= NextRunTokens(*line.front());
    if (room < 0) break;
    sessions.push_back(&PopFront(line));
  }
  return sessions;
}

std::optional<size_t> Batcher::Rotation::FindNext() const {
  for (size_t step = 0; step < lines.size(); ++step) {
    const size_t index = (turn + step) % lines.size();
    if (!lines[index].empty()) return index;
  }
  return std::nullopt;
}

}  // namespace rondo
