// The batch policy: which sessions go next when a lane is free.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "kernels/slot.h"
#include "server/core/limits.h"
#include "server/core/session.h"

namespace rondo {

// Sessions whose front work runs as one job: appends of one model and phase, or a single transfer.
struct Batch {
  bool bulk = false;  // Anything but decode.
  std::vector<Session*> sessions;
};

// Sessions wait in lines, first come first served: one line for each model's decodes, one for each
// model's prefills, and one for exports and imports. The last two kinds are bulk work.
//
//   - Decode goes first, but passes waiting bulk work at most kMaxOvertakes times in a row.
//   - Bulk work leaves one lane to decode, if there are several.
//   - The decode lines take turns, and so do the bulk lines.
//   - A prefill runs one slice and rejoins its line at the back. It enters the line only once it
//     holds a spare slot.
//
// Nothing waits for a batch to fill. Taking a batch costs time in proportion to its size and to the
// number of models.
class Batcher {
 public:
  static constexpr int kMaxOvertakes = 4;

  // `spares` has a list for each model. `models` must outlive the batcher.
  Batcher(std::span<const ModelPlan> models, const Limits& limits,
          std::vector<std::vector<Slot>> spares);

  // Lines a session up for the work at the front of its queue. Requires that it is in no line.
  void Add(Session& session);

  // Call when the front work leaves the queue, done or not: gives up its place and its spare slot.
  void Release(Session& session);

  // The next batch for a free lane, given how many other lanes are running bulk work.
  std::optional<Batch> Take(int bulk_lanes);

  // The length of the next run of the append at the front. It never depends on the batch.
  int64_t NextRunTokens(Session& session) const;

 private:
  using Line = std::deque<Session*>;

  struct Rotation {
    // The first line, from the one whose turn it is, in which anyone waits.
    std::optional<size_t> FindNext() const;

    std::vector<Line> lines;
    size_t turn = 0;
  };

  struct Spares {
    std::vector<Slot> free;
    Line waiting;
  };

  std::vector<Session*> TakeFrom(Rotation& rotation, size_t index);

  const std::span<const ModelPlan> models_;
  const Limits limits_;
  Rotation decode_;  // A line for each model.
  Rotation bulk_;    // A line for each model, then the transfers'.
  std::vector<Spares> spares_;
  int overtakes_ = 0;
};

}  // namespace rondo
