#include "server/core/record.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <type_traits>

namespace rondo {
namespace {

static_assert(std::endian::native == std::endian::little, "numbers are stored as they lie");

template <typename T>
concept Plain = std::is_trivially_copyable_v<T>;

// A sequence is a 32-bit count and then its elements.
struct Writer {
  template <typename... Fields>
  void operator()(const Fields&... fields) {
    (Put(fields), ...);
  }

  void Put(const Plain auto& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  template <typename Sequence>
  void Put(const Sequence& sequence) {
    Put(static_cast<uint32_t>(sequence.size()));
    bytes.append(reinterpret_cast<const char*>(sequence.data()),
                 sequence.size() * sizeof(typename Sequence::value_type));
  }

  std::string bytes;
};

template <typename... Fields>
uint64_t Digest(const Fields&... fields) {
  Writer writer;
  writer(fields...);
  return XXH3_64bits(writer.bytes.data(), writer.bytes.size());
}

uint64_t CommitDigest(Epoch epoch, std::string_view request_id, Position position) {
  const uint64_t place[] = {static_cast<uint64_t>(epoch), static_cast<uint64_t>(position)};
  return XXH3_64bits_withSeed(request_id.data(), request_id.size(),
                              XXH3_64bits(place, sizeof(place)));
}

}  // namespace

void RememberCommit(SessionRecord& record, Epoch epoch, std::string_view request_id,
                    Position position) {
  std::vector<uint64_t>& digests = record.recent_commits;
  const uint64_t digest = CommitDigest(epoch, request_id, position);
  if (digests.size() < kRecentCommits) return digests.push_back(digest);
  digests[record.oldest_commit] = digest;
  record.oldest_commit = (record.oldest_commit + 1) % kRecentCommits;
}

bool RemembersCommit(const SessionRecord& record, Epoch epoch, std::string_view request_id,
                     Position position) {
  const std::vector<uint64_t>& digests = record.recent_commits;
  return std::ranges::find(digests, CommitDigest(epoch, request_id, position)) != digests.end();
}

uint64_t DigestOf(const Append& prompt, const GenerateSettings& settings) {
  const Sampling& sampling = settings.sampling;
  return Digest(prompt.position, prompt.tokens, settings.max_tokens, sampling.temperature,
                sampling.top_k, sampling.top_p, settings.seed, settings.stop_ids);
}

}  // namespace rondo
