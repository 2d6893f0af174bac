#include "server/engine/record_codec.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

namespace rondo {
namespace {

static_assert(std::endian::native == std::endian::little, "numbers are stored as they lie");

constexpr uint8_t kVersion = 1;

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

// Each step is false if the bytes have run out.
struct Reader {
  template <typename... Fields>
  bool operator()(Fields&... fields) {
    return (Get(fields) && ...);
  }

  bool Get(Plain auto& value) { return Take(&value, sizeof(value)); }

  template <typename Sequence>
  bool Get(Sequence& sequence) {
    constexpr size_t kElementBytes = sizeof(typename Sequence::value_type);
    uint32_t count = 0;
    if (!Get(count) || count > rest.size() / kElementBytes) return false;
    sequence.resize(count);
    return count == 0 || Take(sequence.data(), count * kElementBytes);
  }

  bool Take(void* to, size_t size) {
    if (size > rest.size()) return false;
    std::memcpy(to, rest.data(), size);
    rest.remove_prefix(size);
    return true;
  }

  std::string_view rest;
};

}  // namespace

std::string EncodeRecord(const SessionRecord& record) {
  std::vector<uint64_t> oldest_first = record.recent_commits;
  std::ranges::rotate(oldest_first, oldest_first.begin() + static_cast<int>(record.oldest_commit));
  Writer write;
  write(kVersion, record.opening_request, record.first_epoch, record.epoch,
        static_cast<uint8_t>(record.kept), record.resumed_epoch, record.resumed_position,
        oldest_first);
  if (const std::optional<Generation>& generation = record.generation) {
    write(generation->request_id, generation->request_digest, generation->epoch, generation->start,
          generation->tokens, static_cast<uint8_t>(generation->finish));
  }
  return std::move(write.bytes);
}

std::optional<SessionRecord> DecodeRecord(std::string_view bytes) {
  Reader read{bytes};
  SessionRecord record;
  uint8_t version = 0;
  uint8_t kept = 0;
  if (!read(version) || version != kVersion ||
      !read(record.opening_request, record.first_epoch, record.epoch, kept, record.resumed_epoch,
            record.resumed_position, record.recent_commits)) {
    return std::nullopt;
  }
  // The bound leaves room for every epoch that could follow.
  const bool ordered = Epoch{} < record.first_epoch && record.first_epoch <= record.epoch &&
                       record.resumed_epoch <= record.epoch &&
                       record.epoch < Epoch{uint64_t{1} << 63};
  if (!ordered || kept > 1 || record.recent_commits.size() > kRecentCommits) return std::nullopt;
  record.kept = kept == 1;
  if (read.rest.empty()) return record;

  Generation& generation = record.generation.emplace();
  uint8_t finish = 0;
  if (!read(generation.request_id, generation.request_digest, generation.epoch, generation.start,
            generation.tokens, finish) ||
      finish > static_cast<uint8_t>(FinishReason::kLength) || !read.rest.empty()) {
    return std::nullopt;
  }
  generation.finish = static_cast<FinishReason>(finish);
  return record;
}

}  // namespace rondo
