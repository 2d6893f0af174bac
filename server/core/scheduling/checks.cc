#include "server/core/scheduling/checks.h"

#include <limits>

namespace rondo {

Refusal AlreadyExists(const SessionKey& key) {
  return Refuse(Reason::kSessionExists, "session ", Quote(key.id), " already exists");
}

Refusal RolledBack(const Session& session) {
  const SessionRecord& record = session.record;
  return Refuse(Reason::kRolledBack, "the server stopped without saving session ",
                Quote(session.key.id), ", which went back to its last save, at position ",
                Number(record.resumed_position), "; it is now in epoch ", Number(record.epoch));
}

std::optional<Refusal> CheckNotRolledBack(const Session& session, Epoch epoch) {
  const SessionRecord& record = session.record;
  // A run that crashed may have gone on to epochs beyond the present one.
  if (record.resumed_epoch == Epoch{} || epoch < record.first_epoch ||
      (epoch >= record.resumed_epoch && epoch <= record.epoch)) {
    return std::nullopt;
  }
  return RolledBack(session);
}

std::optional<Refusal> CheckEpoch(const Session& session, Epoch epoch) {
  if (epoch == session.record.epoch) return std::nullopt;
  if (auto refusal = CheckNotRolledBack(session, epoch)) return refusal;
  return Refuse(Reason::kWrongEpoch, "session ", Quote(session.key.id), " is in epoch ",
                Number(session.record.epoch), ", not ", Number(epoch));
}

// Epochs only grow, so the range has all of the session's own, and none of an earlier session's
// with its key.
std::optional<Refusal> CheckEverIn(const Session& session, Epoch epoch) {
  const SessionRecord& record = session.record;
  if (epoch == Epoch{} || (epoch >= record.first_epoch && epoch <= record.epoch)) {
    return std::nullopt;
  }
  return CheckEpoch(session, epoch);
}

std::optional<Refusal> CheckIsNext(const Session& session, Epoch epoch, Position position) {
  if (auto refusal = CheckEpoch(session, epoch)) return refusal;
  if (session.generator != nullptr) {
    return Refuse(Reason::kGenerating, "session ", Quote(session.key.id), " is generating");
  }
  const Session::Projection next = session.LookAhead();
  // After a rewind, positions of the old epoch recur, so a late duplicate could pass for new work.
  if (next.epoch != epoch) {
    return Refuse(Reason::kWrongEpoch, "session ", Quote(session.key.id),
                  " has a rewind queued, whose result will give the next epoch");
  }
  if (position == next.position) return std::nullopt;
  return Refuse(Reason::kWrongPosition, "session ", Quote(session.key.id), " is at position ",
                Number(next.position),
                next.position == session.position ? "" : " with its queued appends", ", not ",
                Number(position));
}

std::optional<Refusal> CheckRewind(const Append& append, int64_t rewindable_tokens) {
  if (append.rewind <= rewindable_tokens) return std::nullopt;
  return Refuse(Reason::kBeyondDraft, "cannot rewind session ", Quote(append.session.id), " by ",
                append.rewind, ": ",
                rewindable_tokens == 0
                    ? "it has no draft tokens to take back"
                    : absl::StrCat("its draft has only ", rewindable_tokens, " left"));
}

std::optional<Refusal> CheckContext(const ModelPlan& model, Position start, int64_t tokens) {
  const uint64_t limit = model.max_context_tokens;
  if (!model.has_context_limit() ||
      (Number(start) <= limit && Number(tokens) <= limit - Number(start))) {
    return std::nullopt;
  }
  return Refuse(Reason::kContextFull, "the session would have ", Number(start + tokens),
                " tokens, but this model's max_context_tokens is ", limit);
}

std::optional<Refusal> CheckNoOverflow(Position start, int64_t tokens) {
  if (Number(tokens) <= std::numeric_limits<uint64_t>::max() - Number(start)) return std::nullopt;
  return Refuse(Reason::kTooLarge, "the position would overflow 64 bits");
}

}  // namespace rondo
