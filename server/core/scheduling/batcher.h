// The batch policy: which sessions go next when a lane is free.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "server/core/sessions/context.h"
#include "server/core/sessions/session.h"
#include "server/core/sessions/session_list.h"
#include "server/core/state/state_store.h"

namespace rondo {

// Sessions of one model that run as one job.
struct Batch {
  // kTokens to kFork run the work at the front of the sessions' queues. kMoveIn and kMoveOut copy
  // states between tiers. kOffload has no sessions: it copies an entry of the prefix cache to host
  // memory.
  enum class Kind { kTokens, kImport, kExport, kFork, kMoveIn, kMoveOut, kOffload };

  bool is_move() const { return kind == Kind::kMoveIn || kind == Kind::kMoveOut; }

  Kind kind;
  int model;
  bool bulk = true;  // It has no decode.
  std::vector<Session*> sessions;
  bool tried_ahead = false;  // Whether the dispatcher has tried to start the next batch ahead.
};

// Sessions wait in lines, first come first served. Each model has one for decodes and generation
// steps, and one for each kind of bulk work: prefills, imports, exports, forks and moves.
//
//   - Decode goes first, but passes waiting bulk work at most kMaxOvertakes times in a row.
//   - Bulk work leaves one lane to decode, if there are several.
//   - The decode lists take turns, and so do the bulk lists.
//   - A prefill runs one slice and rejoins its list at the back.
//   - A network runs one batch of tokens at a time, which draws on both of its lists. While any
//     decode waits, the prefills in it take about as long as one slice with no context would.
//
// Nothing waits for a batch to fill. Taking a batch costs time in proportion to its size and to the
// number of models.
class Batcher {
 public:
  static constexpr int kMaxOvertakes = 4;

  Batcher(const Context& context, StateStore& store);

  // Queues a session for the job that its front work needs. Requires that it has its room on the
  // device.
  void Add(Session& session);
  static void Remove(Session& session) { session.turn.Unlink(); }

  bool TokensWait(int model) {
    return !lists_[model].decode.empty() || HasBulk(model, Batch::Kind::kTokens);
  }

  // The next batch for a free lane, given what all the lanes are running. It sets the
  // tokens_running of each append in it.
  std::optional<Batch> Take(std::span<const std::optional<Batch>> lanes);

 private:
  static constexpr int kKinds = 7;

  struct Lists {
    SessionList decode;
    std::array<SessionList, 4> work;  // By Batch::Kind.
  };

  // What a batch of tokens can still take.
  struct Room {
    int64_t bytes;
    int64_t tokens;
    // Set while decodes wait: the time left for prefill, in units of one token at position 0.
    std::optional<double> prefill_time;
  };

  bool HasBulk(int model, Batch::Kind kind);
  SessionList& BulkList(int model, Batch::Kind kind);
  Batch TakeTokens(int model, bool prefill_first);
  void Fill(Batch& batch, SessionList& list, Room& room) const;
  Batch TakeTransfers(int model, Batch::Kind kind);

  const Context& context_;
  StateStore& store_;
  std::vector<Lists> lists_;  // By model.
  int decode_turn_ = 0;       // A model.
  int bulk_turn_ = 0;         // A model times kKinds, plus a kind.
  int overtakes_ = 0;
};

}  // namespace rondo
