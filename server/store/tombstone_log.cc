#include "server/store/tombstone_log.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <iterator>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "rondo/v1/record.pb.h"
#include "server/base/checksum.h"
#include "server/store/file_io.h"

namespace rondo {
namespace {

// Only a disk that has stalled lets this many entries pile up.
constexpr int64_t kMaxUnwritten = 1 << 18;

// Goes before each entry.
struct EntryFrame {
  uint64_t bytes;
  uint64_t checksum;
};

void AppendFramed(std::string_view entry, std::string& file) {
  const EntryFrame frame{entry.size(), ChecksumOf(entry)};
  file.append(reinterpret_cast<const char*>(&frame), sizeof(frame)).append(entry);
}

std::string EncodeTombstone(const StoredModel& model, const Tombstone& tombstone) {
  v1::SavedTombstone saved;
  saved.set_model(model.name);
  saved.set_fingerprint(model.fingerprint);
  saved.set_owner(tombstone.key.owner);
  saved.set_session(tombstone.key.id);
  saved.set_opening_request(tombstone.opening_request);
  saved.set_expired(tombstone.why == Reason::kSessionExpired);
  saved.set_lost(tombstone.why == Reason::kSessionLost);
  saved.set_last_epoch(Number(tombstone.last_epoch));
  return saved.SerializeAsString();
}

// Nothing if it is of none of these models.
std::optional<Tombstone> DecodeTombstone(std::span<const StoredModel> models,
                                         const v1::SavedTombstone& saved) {
  const int model = FindStoredModel(models, saved.model(), saved.fingerprint());
  if (model == SessionKey::kNoModel) return std::nullopt;
  return Tombstone{.key = {.model = model, .id = saved.session(), .owner = saved.owner()},
                   .opening_request = saved.opening_request(),
                   .why = saved.expired() ? Reason::kSessionExpired
                          : saved.lost()  ? Reason::kSessionLost
                                          : Reason::kSessionClosed,
                   .last_epoch = Epoch{saved.last_epoch()}};
}

}  // namespace

TombstoneLog::TombstoneLog(const std::filesystem::path& folder, std::vector<StoredModel> models,
                           int64_t limit, std::vector<Tombstone>& found)
    : path_(folder / "tombstones"), models_(std::move(models)), limit_(limit) {
  if (!OpenOrCreate(path_).valid()) return;
  const absl::StatusOr<Entries> entries = Load();
  if (!entries.ok()) return;
  for (const std::string& entry : *entries) {
    v1::SavedTombstone saved;
    if (!saved.ParseFromString(entry)) continue;
    if (auto tombstone = DecodeTombstone(models_, saved)) found.push_back(*std::move(tombstone));
  }
  // A rewrite leaves up to 2 * limit_, and is due after as many more.
  entries_until_compaction_ = std::min(2 * limit_, 4 * limit_ - std::ssize(found));
  writer_.emplace("rondo-tombstone", 1);
  syncer_.emplace("rondo-sync", absl::Seconds(1), [this] { SyncIfWritten(); });
}

TombstoneLog::~TombstoneLog() {
  writer_.reset();
  syncer_.reset();
  SyncIfWritten();
}

void TombstoneLog::Append(std::vector<Tombstone> tombstones) {
  if (tombstones.empty() || !writer_) return;
  const std::lock_guard lock(mutex_);
  if (unwritten_.empty()) writer_->Post([this] { WriteAppended(); });
  std::ranges::move(tombstones, std::back_inserter(unwritten_));
  if (std::ssize(unwritten_) > kMaxUnwritten) {
    unwritten_.erase(unwritten_.begin(), unwritten_.end() - kMaxUnwritten / 2);
  }
}

void TombstoneLog::AfterWriting(absl::AnyInvocable<void() &&> then) {
  if (!writer_) return std::move(then)();
  writer_->Post(std::move(then));
}

void TombstoneLog::WriteAppended() {
  std::unique_lock lock(mutex_);
  const std::vector<Tombstone> batch = std::exchange(unwritten_, {});
  lock.unlock();

  Write(batch).IgnoreError();
  if (entries_until_compaction_ <= 0) Compact().IgnoreError();
  unsynced_ = true;
}

void TombstoneLog::SyncIfWritten() {
  if (!unsynced_.exchange(false)) return;
  fdatasync(OpenOrCreate(path_).get());
  SyncFolder(path_.parent_path()).IgnoreError();
}

absl::Status TombstoneLog::Write(const std::vector<Tombstone>& tombstones) {
  std::string bytes;
  for (const Tombstone& tombstone : tombstones) {
    AppendFramed(EncodeTombstone(models_[tombstone.key.model], tombstone), bytes);
  }
  const Descriptor file = OpenOrCreate(path_);
  if (!file.valid() || (torn_ && ftruncate(file.get(), bytes_) != 0)) {
    return Cannot("write", path_, errno);
  }
  const int error = WriteAt(file, bytes_, std::as_bytes(std::span(bytes)));
  torn_ = error != 0;
  if (torn_) return Cannot("write", path_, error);
  bytes_ += std::ssize(bytes);
  entries_until_compaction_ -= std::ssize(tombstones);
  return absl::OkStatus();
}

// Keeps only each session's last entry. The served models' lost entries, their other ones and those
// of other models each have a limit of their own, so that none crowds out another kind.
absl::Status TombstoneLog::Compact() {
  entries_until_compaction_ = 2 * limit_;
  ABSL_ASSIGN_OR_RETURN(const Entries entries, Load());
  std::vector<std::string_view> latest_first;
  std::set<std::array<std::string, 5>> sessions;
  int64_t lost = 0;
  int64_t ended = 0;
  int64_t others = 0;
  for (const std::string& entry : std::views::reverse(entries)) {
    v1::SavedTombstone saved;
    if (!saved.ParseFromString(entry)) continue;
    const std::array<std::string, 5> session = {saved.session(), saved.owner(),
                                                saved.opening_request(), saved.model(),
                                                saved.fingerprint()};
    if (!sessions.insert(session).second) continue;
    int64_t& count = !DecodeTombstone(models_, saved) ? others : saved.lost() ? lost : ended;
    if (++count <= limit_) latest_first.push_back(entry);
  }
  std::string bytes;
  for (const std::string_view entry : std::views::reverse(latest_first)) AppendFramed(entry, bytes);
  ABSL_RETURN_IF_ERROR(ReplaceFile(path_, bytes));
  bytes_ = std::ssize(bytes);
  return absl::OkStatus();
}

// Reads up to the first entry that is torn or damaged, and sets `bytes_` to that place.
absl::StatusOr<TombstoneLog::Entries> TombstoneLog::Load() {
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(path_));
  Entries entries;
  std::string_view rest = bytes;
  for (EntryFrame frame{}; rest.size() >= sizeof(frame);) {
    std::memcpy(&frame, rest.data(), sizeof(frame));
    const std::string_view entry = rest.substr(sizeof(frame), frame.bytes);
    if (entry.size() != frame.bytes || ChecksumOf(entry) != frame.checksum) {
      break;
    }
    entries.emplace_back(entry);
    rest.remove_prefix(sizeof(frame) + entry.size());
  }
  bytes_ = std::ssize(bytes) - std::ssize(rest);
  torn_ = !rest.empty();
  return entries;
}

}  // namespace rondo
