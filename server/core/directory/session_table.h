#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/time/time.h"
#include "server/core/context.h"
#include "server/core/directory/tombstones.h"
#include "server/core/disk_job.h"
#include "server/core/fleet_job.h"
#include "server/core/limits.h"
#include "server/core/sessions/session.h"

namespace rondo {

// Owns the sessions, gives out their epochs, counts them against quotas, and knows what became of
// those that are gone. A session is busy or idle, and only an idle one can expire.
class SessionTable {
 public:
  SessionTable(Context& context, Quotas quotas, Epoch first_epoch,
               const std::optional<FolderContents>& folder);

  // Why this request may not create a session, room apart. Requires that Find finds none.
  std::optional<Refusal> CheckNew(const SessionKey& key, const std::string& request_id) const;

  // Both give a busy session.
  Session& Create(const SessionKey& key, const std::string& request_id);
  Session& Load(FolderContents::Found found);

  // Later than `after`, which another replica may have drawn, and than the table's own count.
  Epoch NewEpoch(Epoch after);

  // In a fleet, a key is used only between these two, and for at most one session.
  void Enter(const SessionKey& key, DirectoryEntry entry);
  DirectoryEntry Exit(const SessionKey& key);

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

  void MarkBusy(Session& session) { busy_.Join(session.expiry); }
  void MarkIdle(Session& session);
  const Line& busy() const { return busy_; }

  // The session that is next to expire, or null, and when it is.
  Session* longest_idle() const { return idle_.front(); }
  absl::Time NextExpiry() const;

  // Frees a live session's key, and makes it busy until it is destroyed. Without a reason it is as
  // if the session had never been.
  void End(Session& session, std::optional<Reason> why);
  void Destroy(Session& session) { all_.erase(&session); }

  // A lost session holds on to its key until it is closed. Returns whether there was one.
  bool CloseIfLost(const SessionKey& key);

  void Count(Census& census) const;

 private:
  using Order = std::tuple<std::string_view, int, std::string_view>;  // Owner, model and id.

  struct Usage {
    int64_t sessions = 0;
    int64_t state_bytes = 0;
    std::vector<int64_t> by_model;
  };

  Session& Add(const SessionKey& key, SessionRecord record);
  void Charge(const SessionKey& key, int64_t sessions);
  std::optional<Refusal> CheckQuota(const SessionKey& key) const;
  bool IsLost(const SessionKey& key) const;
  void SetLost(const SessionKey& key, bool lost);
  void AddEnding(const SessionKey& key, const std::string& opening_request, Reason why);
  // Of the latest session with this key, or of the one that this request created.
  std::optional<Reason> FindEnding(const SessionKey& key, const std::string* opening_request) const;
  Refusal Explain(const SessionKey& key, Reason why) const;

  Context& context_;
  const Quotas quotas_;
  uint64_t next_epoch_;

  absl::flat_hash_map<const Session*, std::unique_ptr<Session>> all_;
  absl::flat_hash_map<SessionKey, Session*> live_;
  absl::btree_map<Order, const Session*> in_order_;  // Views the live sessions' keys.
  Line busy_;
  Line idle_;  // The longest idle first. A kept session that is idle is in neither line.

  absl::flat_hash_map<std::string, Usage> usage_;  // Of each owner that has a session.
  std::vector<int64_t> live_by_model_;

  Tombstones tombstones_;
  int64_t expired_ = 0;
  // By the names of their files, since a damaged file may not tell whose it is.
  absl::flat_hash_set<std::string> lost_;
  std::function<std::string(const SessionKey&)> file_name_;
  absl::flat_hash_map<SessionKey, DirectoryEntry> entries_;  // A fleet's tombstones and losses.
};

}  // namespace rondo
