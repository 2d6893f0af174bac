#include "server/core/scheduling/batcher.h"

#include <algorithm>
#include <iterator>
#include <limits>

#include "kernels/round_up.h"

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

// How long an append's next token takes, in units of one token at position 0.
double TimePerToken(const ModelPlan& model, const QueuedAppend& append) {
  const auto context = static_cast<double>(Number(append.position + append.tokens_done));
  return 1 + context / model.attention_parity_tokens;
}

// A slice is whole chunks, so its length changes no bit.
int64_t NextSlice(const ModelPlan& model, const QueuedAppend& append, bool decodes_wait) {
  const int64_t left = append.tokens - append.tokens_done;
  if (append.phase() == Phase::kDecode || append.tokens >= model.shortest_unsliced) return left;
  if (!decodes_wait) return std::min(left, std::max(model.slice_tokens, model.lone_slice_tokens));
  const auto in_time =
      static_cast<int64_t>(static_cast<double>(model.slice_tokens) / TimePerToken(model, append));
  return std::min({left, model.slice_tokens, RoundUp<int64_t>(in_time + 1, kChunkTokens)});
}

}  // namespace

Batcher::Batcher(const Context& context, StateStore& store)
    : context_(context), store_(store), lists_(context.models.size()) {}

bool Batcher::HasBulk(int model, Kind kind) {
  if (kind == Kind::kOffload) return store_.cache().entries().OffloadWaits(model);
  return !BulkList(model, kind).empty();
}

SessionList& Batcher::BulkList(int model, Kind kind) {
  if (kind == Kind::kMoveIn) return store_.mover().copies_in(model);
  if (kind == Kind::kMoveOut) return store_.mover().copies_out(model);
  return lists_[model].work[static_cast<int>(kind)];
}

void Batcher::Add(Session& session) {
  const int model = session.key.model;
  if (session.front<IncomingState>() || store_.cache().NeedsRestore(session)) {
    return BulkList(model, Kind::kImport).PushBack(session.turn);
  }
  if (session.front<Export>()) return BulkList(model, Kind::kExport).PushBack(session.turn);
  if (session.front<QueuedFork>()) return BulkList(model, Kind::kFork).PushBack(session.turn);
  const auto* append = session.front<QueuedAppend>();
  const bool decodes = append == nullptr || append->phase() == Phase::kDecode;
  (decodes ? lists_[model].decode : BulkList(model, Kind::kTokens)).PushBack(session.turn);
}

std::optional<Batch> Batcher::Take(std::span<const std::optional<Batch>> lanes) {
  const auto may_run_tokens = [&](int model) {
    return !context_.models[model].network || std::ranges::none_of(lanes, [&](const auto& batch) {
      return batch && batch->model == model && batch->kind == Kind::kTokens;
    });
  };
  const auto models = static_cast<int>(lists_.size());
  const std::optional<int> decode = FindNext(decode_turn_, models, [&](int model) {
    return !lists_[model].decode.empty() && may_run_tokens(model);
  });

  std::optional<int> bulk;
  if (std::ranges::count_if(lanes, [](const auto& batch) { return batch && batch->bulk; }) <
      std::max<int64_t>(1, std::ssize(lanes) - 1)) {
    bulk = FindNext(bulk_turn_, models * kKinds, [&](int index) {
      return HasBulk(index / kKinds, Kind{index % kKinds}) &&
             (Kind{index % kKinds} != Kind::kTokens || may_run_tokens(index / kKinds));
    });
  }

  if (bulk && (!decode || overtakes_ == kMaxOvertakes)) {
    overtakes_ = 0;
    bulk_turn_ = *bulk + 1;
    const int model = *bulk / kKinds;
    const Kind kind{*bulk % kKinds};
    if (kind == Kind::kOffload) return Batch{.kind = kind, .model = model};
    return kind == Kind::kTokens ? TakeTokens(model, /*prefill_first=*/true)
                                 : TakeTransfers(model, kind);
  }
  if (!decode) return std::nullopt;
  if (bulk) ++overtakes_;
  decode_turn_ = *decode + 1;
  return TakeTokens(*decode, /*prefill_first=*/false);
}

Batch Batcher::TakeTokens(int model, bool prefill_first) {
  const ModelPlan& plan = context_.models[model];
  SessionList& decode = lists_[model].decode;
  SessionList& prefill = BulkList(model, Kind::kTokens);
  Room room{.bytes = context_.limits.max_batch_bytes,
            .tokens = plan.network ? context_.limits.max_batch_tokens
                                   : std::numeric_limits<int64_t>::max()};
  if (plan.network && !decode.empty()) room.prefill_time = plan.slice_tokens;

  Batch batch{.kind = Kind::kTokens, .model = model};
  if (prefill_first) Fill(batch, prefill, room);
  const size_t prefills = batch.sessions.size();
  if (plan.network || !prefill_first) Fill(batch, decode, room);
  batch.bulk = batch.sessions.size() == prefills;
  if (plan.network && !prefill_first) Fill(batch, prefill, room);
  return batch;
}

void Batcher::Fill(Batch& batch, SessionList& list, Room& room) const {
  const ModelPlan& model = context_.models[batch.model];
  while (!list.empty() && std::ssize(batch.sessions) < context_.limits.max_batch_sessions) {
    auto* append = list.front()->front<QueuedAppend>();
    int64_t tokens = append == nullptr ? list.front()->front<Step>()->tokens() : 0;
    int64_t bytes = tokens * model.input_bytes;
    double time = 0;
    if (append != nullptr) {
      tokens = append->tokens_running = NextSlice(model, *append, room.prefill_time.has_value());
      bytes = tokens * model.input_bytes + model.OutputOf(append->running_readout()).For(tokens);
      if (append->phase() == Phase::kPrefill) {
        // A slice may run over by part of a chunk.
        time = std::min<double>(static_cast<double>(tokens) * TimePerToken(model, *append),
                                model.slice_tokens);
      }
    }
    const bool fits =
        bytes <= room.bytes && tokens <= room.tokens && time <= room.prefill_time.value_or(time);
    if (!fits && !batch.sessions.empty()) return;
    room.bytes -= bytes;
    room.tokens -= tokens;
    if (room.prefill_time) *room.prefill_time -= time;
    batch.sessions.push_back(list.PopFront());
  }
}

Batch Batcher::TakeTransfers(int model, Kind kind) {
  // Enough sessions to keep PCIe busy, yet few enough that some spare slots come free while others
  // are being filled.
  const ModelPlan& plan = context_.models[model];
  const int64_t most_sessions =
      kind == Kind::kFork ? 1
                          : std::min(context_.limits.max_batch_sessions, plan.restore_slots / 4);
  SessionList& list = BulkList(model, kind);
  Batch batch{.kind = kind, .model = model};
  for (int64_t bytes = 0; !list.empty();) {
    bytes += plan.slot_bytes + plan.PagesAt(list.front()->position).held * plan.page_bytes;
    const bool fits =
        bytes <= context_.limits.max_batch_bytes && std::ssize(batch.sessions) < most_sessions;
    if (!fits && !batch.sessions.empty()) break;
    batch.sessions.push_back(list.PopFront());
  }
  return batch;
}

}  // namespace rondo
