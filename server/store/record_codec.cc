#include "server/store/record_codec.h"

#include <bit>
#include <cstring>
#include <optional>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "rondo/v1/record.pb.h"

namespace rondo {
namespace {

constexpr uint8_t kRecordVersion = 2;

// Reads version 1, whose fields lie end to end. A sequence is a 32-bit count and then its elements.
// Each step is false if the bytes have run out.
struct FieldReader {
  static_assert(std::endian::native == std::endian::little, "numbers are stored as they lie");

  template <typename... Fields>
  bool operator()(Fields&... fields) {
    return (Get(fields) && ...);
  }

  template <typename Field>
  bool Get(Field& field) {
    if constexpr (std::is_trivially_copyable_v<Field>) {
      return Take(&field, sizeof(field));
    } else {
      constexpr size_t kElementBytes = sizeof(typename Field::value_type);
      uint32_t count = 0;
      if (!Get(count) || count > rest.size() / kElementBytes) return false;
      field.resize(count);
      return count == 0 || Take(field.data(), count * kElementBytes);
    }
  }

  bool Take(void* to, size_t size) {
    if (size > rest.size()) return false;
    std::memcpy(to, rest.data(), size);
    rest.remove_prefix(size);
    return true;
  }

  std::string_view rest;
};

std::optional<SessionRecord> DecodeVersion1(std::string_view bytes) {
  FieldReader read{bytes};
  SessionRecord record;
  uint8_t kept = 0;
  if (!read(record.opening_request, record.first_epoch, record.epoch, kept, record.resumed_epoch,
            record.resumed_position, record.recent_commits)) {
    return std::nullopt;
  }
  record.kept = kept != 0;
  // Version 1 does not say, and this way nothing expires by mistake.
  record.saved_by_client = true;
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

std::optional<SessionRecord> DecodeVersion2(std::string_view bytes) {
  v1::SavedRecord saved;
  if (!saved.ParseFromString(bytes)) return std::nullopt;
  SessionRecord record{
      .opening_request = saved.opening_request(),
      .first_epoch = Epoch{saved.first_epoch()},
      .epoch = Epoch{saved.epoch()},
      .kept = saved.kept(),
      .saved_by_client = saved.saved_by_client(),
      .resumed_epoch = Epoch{saved.resumed_epoch()},
      .resumed_position = Position{saved.resumed_position()},
      .recent_commits = {saved.recent_commits().begin(), saved.recent_commits().end()}};
  if (!saved.has_generation()) return record;

  const v1::SavedRecord::Generation& latest = saved.generation();
  if (latest.token_ids_size() != latest.log_probabilities_size() ||
      latest.top_token_ids_size() != latest.top_log_probabilities_size() ||
      latest.top_token_ids_size() % std::max(latest.token_ids_size(), 1) != 0 ||
      latest.finish_reason() > static_cast<uint32_t>(FinishReason::kContextFull)) {
    return std::nullopt;
  }
  record.generation = {.request_id = latest.request_id(),
                       .request_digest = latest.request_digest(),
                       .epoch = Epoch{latest.epoch()},
                       .start = Position{latest.start_position()},
                       .finish = static_cast<FinishReason>(latest.finish_reason()),
                       .seed = latest.seed(),
                       .stop_string = latest.stop_string()};
  for (int index = 0; index < latest.top_token_ids_size(); ++index) {
    record.generation->top.push_back(
        {latest.top_token_ids(index), latest.top_log_probabilities(index)});
  }
  for (int index = 0; index < latest.token_ids_size(); ++index) {
    record.generation->tokens.push_back({latest.token_ids(index), latest.log_probabilities(index)});
  }
  return record;
}

bool IsConsistent(const SessionRecord& record) {
  // The bound leaves room for every epoch that could follow.
  return Epoch{} < record.first_epoch && record.first_epoch <= record.epoch &&
         record.resumed_epoch <= record.epoch && record.epoch < Epoch{uint64_t{1} << 63} &&
         record.recent_commits.size() <= kRecentCommits;
}

}  // namespace

std::string EncodeRecord(const SessionRecord& record) {
  v1::SavedRecord saved;
  saved.set_opening_request(record.opening_request);
  saved.set_first_epoch(Number(record.first_epoch));
  saved.set_epoch(Number(record.epoch));
  saved.set_kept(record.kept);
  saved.set_saved_by_client(record.saved_by_client);
  saved.set_resumed_epoch(Number(record.resumed_epoch));
  saved.set_resumed_position(Number(record.resumed_position));
  const std::vector<uint64_t>& ring = record.recent_commits;
  for (size_t age = 0; age < ring.size(); ++age) {
    saved.add_recent_commits(ring[(record.oldest_commit + age) % ring.size()]);
  }
  if (const std::optional<Generation>& generation = record.generation) {
    v1::SavedRecord::Generation& latest = *saved.mutable_generation();
    latest.set_request_id(generation->request_id);
    latest.set_request_digest(generation->request_digest);
    latest.set_epoch(Number(generation->epoch));
    latest.set_start_position(Number(generation->start));
    for (const auto& [id, log_probability] : generation->tokens) {
      latest.add_token_ids(id);
      latest.add_log_probabilities(log_probability);
    }
    for (const auto& [id, log_probability] : generation->top) {
      latest.add_top_token_ids(id);
      latest.add_top_log_probabilities(log_probability);
    }
    latest.set_seed(generation->seed);
    latest.set_stop_string(generation->stop_string);
    latest.set_finish_reason(static_cast<uint32_t>(generation->finish));
  }
  return static_cast<char>(kRecordVersion) + saved.SerializeAsString();
}

absl::StatusOr<SessionRecord> DecodeRecord(std::string_view bytes) {
  const int version = bytes.empty() ? 0 : static_cast<uint8_t>(bytes.front());
  if (version > kRecordVersion) {
    return absl::UnimplementedError(absl::StrCat("its record has a newer format: version ", version,
                                                 ", and this server reads ", kRecordVersion));
  }
  std::optional<SessionRecord> record;
  if (version == 1) record = DecodeVersion1(bytes.substr(1));
  if (version == 2) record = DecodeVersion2(bytes.substr(1));
  if (!record || !IsConsistent(*record)) return absl::DataLossError("its record is malformed");
  return *std::move(record);
}

}  // namespace rondo
