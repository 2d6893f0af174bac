#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/container/btree_set.h"
#include "server/core/sessions/context.h"
#include "server/core/sessions/session_list.h"

namespace rondo {

// Admission to the device for generations without a session, here "calls". They have no file and
// are never evicted, so they start and grow only as far as the pool can let them all finish, and
// wait otherwise.
//
// Each call is promised room for its prompt and for kPromisedTokens more, which few replies
// outgrow. It takes pages only as it needs them, and until then the prefix cache may use them.
// Beyond all the promises, enough is kept for any one call to reach its max_tokens. Only the oldest
// call may use that reserve, and frees it by ending. So however full the pool is, one call can
// always make progress.
class SessionlessBudget {
 public:
  static constexpr int64_t kPromisedTokens = 4096;

  explicit SessionlessBudget(const Context& context) : context_(context) {}

  // Refuses a call if its identity has so many waiting to start that it would shut others out.
  std::optional<Refusal> CheckWaitingLimit(const std::string& owner) const;

  // Whether the call has been promised room for so many tokens.
  static bool HasPromise(const Session& call, int64_t tokens);
  // The same for what its work needs. If it has not, it waits in line.
  bool Request(Session& call, const Demand& demand);

  // The waiting call to serve next, or null. The oldest running call goes first, then other running
  // calls, and then new ones, for which identities take turns.
  Session* Next() const;
  // Whether the call is the oldest one running, or would be if it started now.
  bool IsOldest(const Session& call) const { return started_.empty() || started_.front() == &call; }
  // How many bytes of the pool must be free to pin before the call can be promised more pages.
  int64_t BytesNeeded(const Session& call) const;
  void Promise(Session& call);

  // Call NotePages after a call has taken pages, and Remove when it has ended.
  void NotePages(Session& call) { Recount(call, call.state.call_.promised_pages); }
  void Remove(Session& call);

 private:
  static int64_t NextPromise(const Session& call);
  static int64_t PagesToReach(const Session& call, int64_t tokens);
  int64_t BytesBeyond(const Session& call, int64_t pages) const;
  void Recount(Session& call, int64_t promised_pages);

  const Context& context_;
  SessionList started_;  // The oldest first.
  SessionList waiting_to_grow_;
  std::map<std::string, SessionList> waiting_to_start_;  // By identity.
  std::string last_to_start_;
  int64_t owed_bytes_ = 0;  // Promised, and not yet taken.
  // For each call that has started, what it may come to need beyond its promise.
  absl::btree_multiset<int64_t> unpromised_bytes_;
};

}  // namespace rondo
