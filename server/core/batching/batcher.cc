#include "server/core/batching/batcher.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

namespace rondo {
namespace {

using Kind = Batch::Kind;

// The first of `count` indices, going round from `turn`, that is `ready`.
std::optional<int> FindNext(int turn, int count, auto ready) {
  for (int step = 0; step < count; ++step) {
    const int index = (turn + step) % count;
    if (ready(index)) return index;
  }
  return std::nullopt;
}

}  // namespace

Batcher::Batcher(const Context& context, Placement& placement)
    : context_(context), lines_(context.models.size()) {
  for (int model = 0; model < std::ssize(lines_); ++model) {
    lines_[model].spares = placement.ReserveSpares(model);
  }
}

void Batcher::Add(Session& session) {
  Lines& lines = lines_[session.key.model];
  if (session.front<Arrival>()) return lines.bulk_of(Kind::kImport).Join(session.turn);
  if (session.front<Export>()) return lines.bulk_of(Kind::kExport).Join(session.turn);
  if (session.front<QueuedFork>()) return lines.bulk_of(Kind::kFork).Join(session.turn);
  const auto* append = session.front<QueuedAppend>();
  if (append == nullptr || append->phase() == Phase::kDecode)
    return lines.decode.Join(session.turn);

  if (session.spare == kNoSlot) {
    if (lines.spares.empty()) return lines.for_spare.Join(session.turn);
    session.spare = lines.spares.back();
    lines.spares.pop_back();
  }
  lines.bulk_of(Kind::kTokens).Join(session.turn);
}

void Batcher::AddErrand(Session& session, Kind kind) {
  lines_[session.key.model].bulk_of(kind).Join(session.errand_turn);
}

void Batcher::Release(Session& session) {
  session.turn.Leave();
  if (session.spare == kNoSlot) return;
  Lines& lines = lines_[session.key.model];
  lines.spares.push_back(std::exchange(session.spare, kNoSlot));
  if (!lines.for_spare.empty()) Add(*lines.for_spare.front());
}

std::optional<Batch> Batcher::Take(std::span<const std::optional<Batch>> lanes) {
  const auto may_run_tokens = [&](int model) {
    return !context_.models[model].network || std::ranges::none_of(lanes, [&](const auto& batch) {
      return batch && batch->model == model && batch->kind == Kind::kTokens;
    });
  };
  const auto models = static_cast<int>(lines_.size());
  const std::optional<int> decode = FindNext(decode_turn_, models, [&](int model) {
    return !lines_[model].decode.empty() && may_run_tokens(model);
  });

  std::optional<int> bulk;
  if (std::ranges::count_if(lanes, [](const auto& batch) { return batch && batch->bulk; }) <
      std::max<int64_t>(1, std::ssize(lanes) - 1)) {
    bulk = FindNext(bulk_turn_, models * kKinds, [&](int index) {
      return !lines_[index / kKinds].bulk[index % kKinds].empty() &&
             (Kind{index % kKinds} != Kind::kTokens || may_run_tokens(index / kKinds));
    });
  }

  if (bulk && (!decode || overtakes_ == kMaxOvertakes)) {
    overtakes_ = 0;
    bulk_turn_ = *bulk + 1;
    const int model = *bulk / kKinds;
    const Kind kind{*bulk % kKinds};
    return kind == Kind::kTokens ? TakeTokens(model, /*prefill_first=*/true)
                                 : TakeTransfers(model, kind);
  }
  if (!decode) return std::nullopt;
  if (bulk) ++overtakes_;
  decode_turn_ = *decode + 1;
  return TakeTokens(*decode, /*prefill_first=*/false);
}

Batcher::Run Batcher::NextRun(Session& session) const {
  const auto* append = session.front<QueuedAppend>();
  if (append == nullptr) return {.tokens = 1, .readout = Readout::kNone};
  const ModelPlan& model = context_.ModelOf(session);
  const int64_t left = append->tokens - append->tokens_done;
  const bool whole = append->phase() == Phase::kDecode || append->tokens >= model.shortest_unsliced;
  const int64_t tokens = whole ? left : std::min(left, model.slice_tokens);
  const bool has_last_token = tokens > 0 && tokens == left;
  const bool silent = append->readout == Readout::kLastLogits && !has_last_token;
  return {.tokens = tokens, .readout = silent ? Readout::kNone : append->readout};
}

Batch Batcher::TakeTokens(int model, bool prefill_first) {
  constexpr int64_t kAny = std::numeric_limits<int64_t>::max();
  const ModelPlan& plan = context_.models[model];
  Line& decode = lines_[model].decode;
  Line& prefill = lines_[model].bulk_of(Kind::kTokens);
  Room room{.bytes = context_.limits.max_batch_bytes,
            .tokens = plan.network ? context_.limits.max_batch_tokens : kAny};
  const int64_t prefill_tokens = plan.network && !decode.empty() ? plan.slice_tokens : kAny;

  Batch batch{.kind = Kind::kTokens, .model = model};
  if (prefill_first) Fill(batch, prefill, room, prefill_tokens);
  const size_t prefills = batch.sessions.size();
  if (plan.network || !prefill_first) Fill(batch, decode, room, kAny);
  batch.bulk = batch.sessions.size() == prefills;
  if (plan.network && !prefill_first) Fill(batch, prefill, room, prefill_tokens);
  return batch;
}

void Batcher::Fill(Batch& batch, Line& line, Room& room, int64_t max_tokens) const {
  const ModelPlan& model = context_.models[batch.model];
  while (!line.empty() && std::ssize(batch.sessions) < context_.limits.max_batch_sessions) {
    Session& session = *line.front();
    const Run run = NextRun(session);
    const int64_t bytes = session.front<Step>() ? int64_t{sizeof(SampledToken)}
                                                : run.tokens * model.input_bytes +
                                                      model.OutputOf(run.readout).For(run.tokens);
    const bool fits = bytes <= room.bytes && run.tokens <= std::min(room.tokens, max_tokens);
    if (!fits && !batch.sessions.empty()) return;
    room.bytes -= bytes;
    room.tokens -= run.tokens;
    max_tokens -= run.tokens;
    batch.sessions.push_back(line.PopFront());
  }
}

Batch Batcher::TakeTransfers(int model, Kind kind) {
  // Enough to keep the bus busy, yet few enough that slots come free while others are being filled.
  const ModelPlan& plan = context_.models[model];
  const int64_t states = std::min({context_.limits.max_batch_bytes / plan.slot_bytes,
                                   context_.limits.max_batch_sessions, plan.transit_slots / 4});
  Line& line = lines_[model].bulk_of(kind);
  Batch batch{.kind = kind, .model = model, .sessions = {line.PopFront()}};
  while (kind != Kind::kFork && !line.empty() && std::ssize(batch.sessions) < states) {
    batch.sessions.push_back(line.PopFront());
  }
  return batch;
}

}  // namespace rondo
