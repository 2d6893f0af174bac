#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/time/time.h"
#include "server/core/directory/directory.h"
#include "server/core/disk_job.h"
#include "server/core/limits.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/session.h"

namespace rondo {

// Owns the sessions, gives out their epochs, counts them against quotas, and tells the directory
// when they end. A session is busy or idle, and only an idle one can expire.
class SessionTable {
 public:
  SessionTable(Context& context, Directory& directory, Quotas quotas, Epoch first_epoch,
               const std::optional<FolderContents>& folder);

  // Why this request may not create a session: for what its key has had, and for the limits on
  // sessions. Both require that Find finds none.
  std::optional<Refusal> CheckNew(const SessionKey& key, const std::string& request_id) const;
  std::optional<Refusal> CheckLimits(const SessionKey& key) const;

  // Both give a busy session.
  Session& Create(const SessionKey& key, const std::string& request_id);
  Session& Load(FolderContents::Found found);

  // Later than `after`, which another replica may have drawn, and than the table's own count.
  Epoch NewEpoch(Epoch after);

  // Counts so many pages of a live session against its owner's quota, unless they are more than it
  // had and would exceed that.
  std::optional<Refusal> ChargePages(Session& session, int64_t pages);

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
  SessionList List(const Listing& listing) const;
  std::vector<int64_t> SessionsOf(const std::string& owner) const;

  void MarkOpened(const Session& session) { directory_.NoteOpened(session.key, session.record); }
  void MarkBusy(Session& session);
  void MarkIdle(Session& session);
  const Line& busy() const { return busy_; }

  // The session that is next to expire, or null, and when it is.
  Session* longest_idle() const { return idle_.front(); }
  absl::Time NextExpiry() const;
  // The longest idle session that may expire for a new one's sake, or null: see kStaleAfter. It is
  // this owner's, unless that is null.
  Session* FindStale(const std::string* owner, const Session* except) const;

  // Frees a live session's key, and makes it busy until it is destroyed. Without a reason it is as
  // if the session had never been.
  void End(Session& session, std::optional<Reason> why);
  void Destroy(Session& session) { all_.erase(&session); }

  void Count(Census& census) const;

 private:
  using Order = std::tuple<std::string_view, int, std::string_view>;  // Owner, model and id.

  struct Owner {
    Usage usage;
    std::vector<int64_t> sessions_by_model;
    Line idle;  // Its part of `idle_`, if it has a quota.
  };

  Session& Add(const SessionKey& key, SessionRecord record);
  int64_t BytesOf(const Session& session) const;
  void Charge(const Session& session, int64_t sign);
  // Whether the key's owner may have `extra` on top of `own`, which this key has already.
  std::optional<Refusal> CheckQuota(const SessionKey& key, Usage own, Usage extra) const;
  Refusal Explain(const SessionKey& key, Reason why) const;

  Context& context_;
  Directory& directory_;
  const Quotas quotas_;
  uint64_t next_epoch_;

  absl::flat_hash_map<const Session*, std::unique_ptr<Session>> all_;
  absl::flat_hash_map<SessionKey, Session*> live_;
  absl::btree_map<Order, const Session*> in_order_;  // Views the live sessions' keys.
  Line busy_;
  Line idle_;  // The longest idle first. One that cannot expire is in neither line.

  absl::node_hash_map<std::string, Owner> owners_;  // Each that has a session.
  std::vector<int64_t> live_by_model_;
  int64_t expired_ = 0;
};

}  // namespace rondo
