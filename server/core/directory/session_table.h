#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/time/time.h"
#include "server/base/limits.h"
#include "server/core/directory/directory.h"
#include "server/core/disk_job.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/session.h"

namespace rondo {

// Owns the sessions, gives out their epochs, counts them against quotas, and tells the directory
// when they end. A session is busy or idle, and only an idle one can expire.
class SessionTable {
 public:
  SessionTable(Context& context, Directory& directory, Quotas quotas, Epoch first_epoch,
               const std::optional<FolderContents>& folder);

  // Whether a request may create a session. CheckNew looks at the key's tombstones, and CheckLimits
  // at quotas and limits. Both require that the key has no live session.
  std::optional<Refusal> CheckNew(const SessionKey& key, const std::string& request_id) const;
  std::optional<Refusal> CheckLimits(const SessionKey& key) const;

  // A new or loaded session starts out busy.
  Session& Create(const SessionKey& key, const std::string& request_id);
  Session& Load(FolderContents::Found found);

  // An epoch later than any that this table has given, and than `after`, which may come from
  // another replica.
  Epoch NewEpoch(Epoch after);

  // Sets how many pages a live session counts for in its identity's quota and the state folder's
  // budget. It refuses growth past either. In a fleet, growth may also set `awaited_grant`, which
  // the work must then wait for.
  std::optional<Refusal> ChargePages(Session& session, int64_t pages);
  // Like ChargePages, for growth that cannot wait for the fleet. False if it has charged nothing.
  bool ChargePagesAtOnce(Session& session, int64_t pages);
  std::vector<FleetJob> TakeResizes() { return std::exchange(resizes_, {}); }
  Refusal OverQuota(const SessionKey& key) const;

  // The live session with this key, or null.
  Session* Find(const SessionKey& key) const;
  void PrefetchFind(const SessionKey& key) const { live_.prefetch(key); }
  // Whether this request created the live session with this key, or one that is remembered.
  bool WasOpenedBy(const SessionKey& key, const std::string& request_id) const;

  // What to tell a caller for whom Find found nothing.
  Refusal WhyGone(const SessionKey& key) const;

  // `visit` must not create or end any.
  void ForEachLive(auto visit) const {
    for (const auto& [order, session] : in_order_) visit(*session);
  }
  ListResult List(const Listing& listing) const;
  std::vector<int64_t> SessionsOf(const std::string& owner) const;

  void MarkOpened(const Session& session) { directory_.NoteOpened(session.key, session.record); }
  void MarkBusy(Session& session);
  void MarkIdle(Session& session);
  const SessionList& busy() const { return busy_; }

  // The session that is next to expire, or null, and when it is.
  Session* longest_idle() const { return idle_.front(); }
  absl::Time NextExpiry() const;
  // The longest idle session that may expire to make room for a new one, or null: see kStaleAfter.
  // Unless `owner` is null, only that identity's sessions count.
  Session* FindStale(const std::string* owner, const Session* except) const;

  // Frees a live session's key, and makes the session busy until it is destroyed. Without a reason
  // it leaves no tombstone.
  void End(Session& session, std::optional<Reason> why);
  void Destroy(Session& session) { all_.erase(&session); }

  void Count(SchedulerStats& stats) const;

 private:
  using Order = std::tuple<std::string_view, int, std::string_view>;  // Owner, model and id.

  struct Owner {
    Usage usage;
    std::vector<int64_t> sessions_by_model;
    SessionList idle;  // Its part of `idle_`, if it has a quota.
  };

  Session& Add(const SessionKey& key, SessionRecord record);
  int64_t BytesOf(const Session& session) const;
  int64_t FileBytes(const SessionKey& key, int64_t pages) const;
  void Charge(const Session& session, int64_t sign);
  // Whether the key's owner may have `extra` more.
  std::optional<Refusal> CheckQuota(const SessionKey& key, Usage extra) const;
  std::optional<Refusal> CheckFolder(int64_t extra_bytes) const;
  std::optional<int64_t> FleetQuotaOf(const Session& session) const;
  void QueueResize(Session& session);
  Refusal Explain(const SessionKey& key, Reason why) const;

  Context& context_;
  Directory& directory_;
  const Quotas quotas_;
  uint64_t next_epoch_;

  absl::flat_hash_map<const Session*, std::unique_ptr<Session>> all_;
  absl::flat_hash_map<SessionKey, Session*> live_;
  absl::btree_map<Order, const Session*> in_order_;  // Views the live sessions' keys.
  SessionList busy_;
  SessionList idle_;  // The longest idle first. One that cannot expire is in neither list.

  absl::node_hash_map<std::string, Owner> owners_;  // Each that has a session.
  std::vector<int64_t> live_by_model_;
  // Generations without a session. They count against limits, but are not in `live_`.
  int64_t calls_ = 0;
  int64_t expired_ = 0;
  const bool has_folder_;
  int64_t folder_bytes_ = 0;  // What the live sessions' files can come to.
  std::vector<FleetJob> resizes_;
  uint64_t last_grant_ = 0;
};

}  // namespace rondo
