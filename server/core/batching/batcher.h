// The batch policy: which sessions go next when a lane is free.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/readout.h"
#include "kernels/slot.h"
#include "server/core/context.h"
#include "server/core/sessions/line.h"
#include "server/core/sessions/session.h"
#include "server/core/state/placement.h"

namespace rondo {

// Sessions of one model whose errands or front work run as one job.
struct Batch {
  enum class Kind { kTokens, kImport, kExport, kFork };

  Kind kind;
  int model;
  bool bulk = true;  // It has no decode.
  std::vector<Session*> sessions;
};

// Sessions wait in lines, first come first served. Each model has one for decodes and generation
// steps, and one for each kind of bulk work: prefills, imports, exports and forks.
//
//   - Decode goes first, but passes waiting bulk work at most kMaxOvertakes times in a row.
//   - Bulk work leaves one lane to decode, if there are several.
//   - The decode lines take turns, and so do the bulk lines.
//   - A prefill runs one slice and rejoins its line at the back. It enters the line only once it
//     holds a spare slot.
//   - A network has one batch of tokens in flight, which draws on both of its lines. While any
//     decode waits, the prefills in it come to at most one slice.
//
// Nothing waits for a batch to fill. Taking a batch costs time in proportion to its size and to the
// number of models.
class Batcher {
 public:
  static constexpr int kMaxOvertakes = 4;

  // What the front work, an append or a step, runs next. It never depends on the batch.
  struct Run {
    int64_t tokens;
    Readout readout;
  };

  Batcher(const Context& context, Placement& placement);

  // Lines a session up for the job that its front work needs. Requires that it has its slots.
  void Add(Session& session);
  // Lines it up for the import or export that its errand needs.
  void AddErrand(Session& session, Batch::Kind kind);

  // Call when the front work leaves the queue, done or not: gives up its place and its spare slot.
  void Release(Session& session);

  // The next batch for a free lane, given what all the lanes are running.
  std::optional<Batch> Take(std::span<const std::optional<Batch>> lanes);

  Run NextRun(Session& session) const;

 private:
  static constexpr int kKinds = 4;

  struct Lines {
    Line& bulk_of(Batch::Kind kind) { return bulk[static_cast<int>(kind)]; }

    Line decode;
    std::array<Line, kKinds> bulk;  // By Batch::Kind.
    Line for_spare;
    std::vector<Slot> spares;
  };

  // What a batch of tokens can still take.
  struct Room {
    int64_t bytes;
    int64_t tokens;
  };

  Batch TakeTokens(int model, bool prefill_first);
  void Fill(Batch& batch, Line& line, Room& room, int64_t max_tokens) const;
  Batch TakeTransfers(int model, Batch::Kind kind);

  const Context& context_;
  std::vector<Lines> lines_;  // By model.
  int decode_turn_ = 0;       // A model.
  int bulk_turn_ = 0;         // A model times kKinds, plus a kind.
  int overtakes_ = 0;
};

}  // namespace rondo
