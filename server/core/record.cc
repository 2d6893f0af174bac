#include "server/core/record.h"

#include <algorithm>
#include <bit>
#include <type_traits>

#include "server/base/checksum.h"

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
  return ChecksumOf(writer.bytes);
}

uint64_t CommitDigest(Epoch epoch, std::string_view request_id, Position position) {
  const uint64_t place[] = {static_cast<uint64_t>(epoch), static_cast<uint64_t>(position)};
  return ChecksumOf(std::as_bytes(std::span(request_id)),
                    /*seed=*/ChecksumOf(std::as_bytes(std::span(place))));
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
  return Digest(prompt.position, prompt.tokens, settings.max_tokens, settings.digest);
}

bool HasDigest(const Append& prompt, const GenerateSettings& settings, uint64_t digest) {
  return digest == DigestOf(prompt, settings) || digest == settings.format_1_digest;
}

uint64_t Format1Digest(Position position, int64_t prompt_tokens, int64_t max_tokens,
                       const Sampling& sampling, uint64_t seed, std::span<const int32_t> stop_ids) {
  return Digest(position, prompt_tokens, max_tokens, sampling.temperature, sampling.top_k,
                sampling.top_p, seed, std::vector(stop_ids.begin(), stop_ids.end()));
}

}  // namespace rondo
