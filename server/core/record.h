#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/core/generate.h"
#include "server/core/request.h"

namespace rondo {

// A session's metadata. With its key, position and state, this is enough to restore the session in
// another process.
struct SessionRecord {
  std::string opening_request;  // The id of the request that created it.
  Epoch first_epoch{};          // Later than every epoch of the earlier sessions with its key.
  Epoch epoch{};
  bool kept = false;
  bool saved_by_client = false;  // Its client has asked for a save.
  // The epoch and position in which it last restarted after a crash. The epoch is 0 if it never
  // has.
  Epoch resumed_epoch{};
  Position resumed_position{};
  std::vector<uint64_t> recent_commits;  // A ring: see RememberCommit.
  size_t oldest_commit = 0;
  std::optional<Generation> generation;
};

// A record has digests of its session's latest commits. They only choose between refusals, "your
// reply is lost" or "wrong position or epoch", so neither forgetting nor a collision can run an
// append twice.
inline constexpr size_t kRecentCommits = 256;

void RememberCommit(SessionRecord& record, Epoch epoch, std::string_view request_id,
                    Position position);
bool RemembersCommit(const SessionRecord& record, Epoch epoch, std::string_view request_id,
                     Position position);

// For Generation::request_digest. Every digest here is the same in every process, so it can be
// saved.
uint64_t DigestOf(const Append& prompt, const GenerateSettings& settings);
// Whether this request is the one that a stored digest was taken of.
bool HasDigest(const Append& prompt, const GenerateSettings& settings, uint64_t digest);

// The digest that a record of format 1 holds, so that a retry of its generation is still
// recognised.
uint64_t Format1Digest(Position position, int64_t prompt_tokens, int64_t max_tokens,
                       const Sampling& sampling, uint64_t seed, std::span<const int32_t> stop_ids);

}  // namespace rondo
