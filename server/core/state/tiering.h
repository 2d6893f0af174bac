// The tier policy: which sessions move, and when.
#pragma once

#include <vector>

#include "absl/time/time.h"
#include "server/core/context.h"
#include "server/core/sessions/line.h"
#include "server/core/sessions/session.h"
#include "server/core/state/archive.h"
#include "server/core/state/mover.h"
#include "server/core/state/placement.h"

namespace rondo {

//   - A session whose work needs the device waits in its model's line for a transit slot.
//   - A transit slot that has been used is made up for at once, ahead of the next need, by evicting
//     the model's longest idle session. So evictions overlap restores.
//   - If sessions wait and none is idle, a busy one that has had kTurn on the device makes way.
//   - A model that is short of slots also displaces other models' sessions that have been idle for
//     longer than its own, so the pool follows the load.
//   - The longest idle sessions in the host tier go on to the disk, to keep an eighth of it free.
class Tiering {
 public:
  static constexpr absl::Duration kTurn = absl::Milliseconds(100);

  Tiering(Context& context, Placement& placement, Mover& mover, Archive& archive);

  // Call whenever a live session that is not running has changed. Sets about whatever its state
  // needs, and returns whether its front work can now have a job.
  bool Prepare(Session& session);

  // Call when no session is unsettled. Starts the moves that have become possible.
  void Advance();

  // Empties the line of a model's sessions that wait for slots.
  std::vector<Session*> TakeWaiting(int model);

  bool idle() const;

 private:
  struct Model {
    Line waiting;
    // Those on the device that have no use for it now, the longest so first. A parent that waits
    // for its child's slot is among them, or a pool full of such parents would never have one.
    Line resting;
  };

  // Returns false if a save has taken hold of the session.
  bool AttendToSave(Session& session);
  void Rest(Session& session);
  bool MakeWay(Session& session);
  void LendSlots(int model);
  void RegainSlots(int model);
  void DisplaceOthers(int model, absl::Time idle_before);
  void TrimHostTier();

  Context& context_;
  Placement& placement_;
  Mover& mover_;
  Archive& archive_;
  std::vector<Model> models_;
  Line resting_on_host_;
};

}  // namespace rondo
