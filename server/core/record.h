#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/core/generate.h"
#include "server/core/request.h"

namespace rondo {

// All of a session but its key, its position and its state. With those, it can take the session's
// place in another process.
struct SessionRecord {
  std::string opening_request;  // The id of the request that created it.
  Epoch first_epoch{};          // Later than every epoch of the earlier sessions with its key.
  Epoch epoch{};
  bool kept = false;
  bool saved_by_client = false;  // Its client has asked for a save.
  // Where it last came back from a crash. The epoch is 0 if it never has.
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

// For Generation::request_digest. Like those above, it is the same in every process.
uint64_t DigestOf(const Append& prompt, const GenerateSettings& settings);

}  // namespace rondo
