// The prompts that the prefix cache knows, as a tree for each model and identity.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/page.h"
#include "server/core/request.h"
#include "server/core/sessions/session_list.h"

namespace rondo {

// Prompts are compared in blocks, at whose ends both a page and a chunk of the scan end.
inline constexpr int kBlockTokens = kPageTokens;
static_assert(kBlockTokens % kChunkTokens == 0);

// The first `blocks` blocks of some prompt.
struct Prefix {
  // The prefix's cached state in one tier. `slot` and `page` are offsets in that tier's memory.
  struct Copy {
    std::optional<int64_t> slot;  // With the pages of its blocks, this is an entry.
    bool ready = false;           // The slot has been written.
    int64_t page = 0;             // Of its last block, while that has users.
    // Counts its own entry, and each child whose page has users.
    int32_t page_users = 0;
  };

  int64_t tokens() const { return blocks * kBlockTokens; }

  // Kept by PrefixTree.
  Prefix* parent = nullptr;
  int model = 0;
  int64_t blocks = 0;
  std::array<int32_t, kBlockTokens> last_block{};
  int32_t children = 0;
  int32_t holds = 0;

  // Kept by CacheEntries.
  std::array<Copy, 2> copies;  // On the device and on the host, by Tier.
  int32_t users = 0;           // Jobs that read or write its entry, or are about to.
  double last_used = 0;
  std::pair<double, uint64_t> rank;

  // Kept by PrefixCache.
  const Session* leader = nullptr;  // A prefill that has yet to pass its end.
  SessionList followers;            // Those that wait for the leader to leave an entry here.
};

// A prefix lasts while it is held, or a longer one lasts. Tokens are compared in full, so no
// collision of hashes can mix two prompts up.
class PrefixTree {
 public:
  // Returns a prefix for each whole block of the prompt, the shortest first, and holds the longest
  // until Release. Requires at least one whole block.
  std::vector<Prefix*> Insert(const SessionKey& key, std::span<const int32_t> ids);

  static void Hold(Prefix& prefix) { ++prefix.holds; }
  void Release(Prefix& prefix);

  int64_t size() const { return std::ssize(prefixes_); }

 private:
  using Owner = std::pair<int, std::string>;  // A model and an identity.

  struct Edge {
    bool operator==(const Edge& other) const {
      return parent == other.parent && std::ranges::equal(block, other.block);
    }

    template <typename Hash>
    friend Hash AbslHashValue(Hash hash, const Edge& edge) {
      return Hash::combine_contiguous(Hash::combine(std::move(hash), edge.parent),
                                      edge.block.data(), edge.block.size());
    }

    const Prefix* parent;
    std::span<const int32_t> block;  // In the map, it views the child's own.
  };

  // Prefixes of no blocks. They stay, since models and identities are as few as the config lists.
  std::map<Owner, Prefix> roots_;
  absl::flat_hash_map<Edge, std::unique_ptr<Prefix>> prefixes_;
};

}  // namespace rondo
