#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "server/core/limits.h"
#include "server/core/range_allocator.h"
#include "server/core/session.h"
#include "server/core/tombstones.h"

namespace rondo {

// Owns the sessions and the pool that their slots come from, and knows what became of those that
// are gone. A session is busy or idle, and only an idle one can expire.
class SessionTable {
 public:
  // Epochs count up from `first_epoch`. `models` must outlive the table.
  SessionTable(std::span<const ModelPlan> models, const Limits& limits, Epoch first_epoch);

  // Sets every model's spare slots aside for good. Call it once, first; the pool must hold them.
  std::vector<std::vector<Slot>> ReserveSpares();

  // A new, busy session. Requires that Find finds none.
  std::variant<Session*, Refusal> Create(const SessionKey& key, const std::string& request_id);

  // Later than every epoch before it.
  Epoch NewEpoch() { return Epoch{next_epoch_++}; }

  // The live session with this key, or null.
  Session* Find(const SessionKey& key) const;

  // What to tell a caller for whom Find found nothing.
  Refusal WhyGone(const SessionKey& key) const;

  void MarkBusy(Session& session);
  void MarkIdle(Session& session, absl::Time now);  // `now` never decreases.

  // Frees a live session's key. Without a reason it is as if the session had never been.
  void End(Session& session, std::optional<Reason> why);

  // Frees the memory and the slot of a session that has ended.
  void Destroy(Session& session);

  // Ends and destroys the sessions that have been idle for too long.
  void Expire(absl::Time now);
  absl::Time NextExpiry() const;

  std::list<Session>& busy() { return busy_; }
  bool all_idle() const { return busy_.empty(); }

  const std::vector<int64_t>& live_by_model() const { return live_by_model_; }
  int64_t session_bytes() const { return pool_.used() - spare_bytes_; }
  int64_t spare_bytes() const { return spare_bytes_; }
  int64_t expired() const { return expired_; }

 private:
  Refusal Explain(const SessionKey& key, Reason why) const;

  const std::span<const ModelPlan> models_;
  const Limits limits_;
  uint64_t next_epoch_;

  RangeAllocator pool_;
  int64_t spare_bytes_ = 0;

  std::list<Session> busy_;
  std::list<Session> idle_;  // The longest idle first.
  absl::flat_hash_map<SessionKey, Session*> live_;
  std::vector<int64_t> live_by_model_;
  Tombstones tombstones_;
  int64_t expired_ = 0;
};

}  // namespace rondo
