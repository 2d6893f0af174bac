#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "server/backend/backend.h"
#include "server/core/cache/cache_entries.h"
#include "server/core/cache/prefix_tree.h"
#include "server/core/sessions/context.h"
#include "server/core/state/device_pool.h"

namespace rondo {

// Lets a new session's first prefill start where an earlier one with the same beginning has left
// an entry. An entry is the state that prefill made after whole chunks, and the rest is a prefill
// too, so a hit and a miss give bit-identical results.
//
// A recurrent state cannot be truncated, so a prompt's first prefill saves entries wherever a later
// prompt is likely to diverge from it:
//
//   - Just before its end, and before its first and last few messages begin or end.
//   - Where earlier prompts have diverged.
//   - At regular intervals, which are shorter if a slot is small compared with its KV pages.
//
// The order of calls for a session is as follows. Those after Begin do nothing unless Begin found
// the prompt cacheable.
//
//   Begin, then FindLeader and TakeHit until it has room, Start, jobs, End.
class PrefixCache {
 public:
  PrefixCache(Context& context, DevicePool& pool, std::span<std::byte> host_memory);

  // Call whenever the session's front work is about to ask for room.
  void Begin(Session& session);

  // If another prefill is already computing a prefix of this prompt, returns the list in which to
  // wait for it. The session is marked dirty once that prefill has passed the prefix.
  SessionList* FindLeader(const Session& session);

  // Holds the longest entry that the prompt can use, and returns its first pages, as far as they
  // are on the device. DropHit lets go of the entry, and says whether there was one.
  std::vector<Page> TakeHit(const Session& session);
  bool DropHit(const Session& session);

  // Call once the session has its device memory. Its prefill then skips the cached tokens.
  void Start(Session& session);

  // If the cache hit is in host memory, the session's first job is an import that copies it to the
  // session's device memory.
  bool NeedsRestore(const Session& session) const;
  void AddRestore(const Session& session, std::vector<StateTransfer>& states,
                  std::vector<PageTransfer>& pages);
  // Makes the first slice start from the hit, and makes any slice write the entries that lie within
  // it.
  void PlanSlice(const Session& session, TokenRun& run);
  // Call after each such import or slice that has succeeded.
  void FinishJob(const Session& session);

  // The front work is over, committed or not.
  void End(const Session& session);

  CacheEntries& entries() { return entries_; }
  const CacheEntries& entries() const { return entries_; }

 private:
  struct Prompt {
    std::vector<Prefix*> path;  // One for each block, without the last token, which must run.
    std::vector<bool> before_boundary;  // For each prefix in `path`.
    Prefix* hit = nullptr;              // Until the job that reads it is over.
    Tier hit_tier = Tier::kDevice;
    size_t shared_pages = 0;
    int64_t awaited_blocks = 0;  // When it last waited for a leader.

    // The entries that the job in flight is writing.
    std::vector<Prefix*> writing;
    std::vector<Checkpoint> checkpoints;
  };

  Prompt* Find(const Session& session);
  Prefix* LongestHit(const Session& session, const Prompt& prompt) const;
  bool WantsEntry(const Prompt& prompt, const Prefix& prefix) const;
  std::optional<Slot> BeginWrite(Prompt& prompt, Prefix& prefix);
  void StopLeading(const Session& session, Prefix& prefix);

  Context& context_;
  PrefixTree tree_;
  CacheEntries entries_;
  absl::node_hash_map<const Session*, Prompt> prompts_;
};

}  // namespace rondo
