#include "server/store/tombstone_log.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <optional>
#include <ranges>
#include <span>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "rondo/v1/record.pb.h"
#include "server/store/checksum.h"
#include "server/store/file_io.h"

namespace rondo {
namespace {

// Goes before each entry.
struct EntryFrame {
  uint64_t bytes;
  uint64_t checksum;
};

void AppendFramed(std::string_view entry, std::string& file) {
  const EntryFrame frame{entry.size(), ChecksumOf(std::as_bytes(std::span(entry)))};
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
                                         std::string_view entry) {
  v1::SavedTombstone saved;
  if (!saved.ParseFromString(entry)) return std::nullopt;
  const auto model = std::ranges::find(models, saved.model(), &StoredModel::name);
  if (model == models.end() || model->fingerprint != saved.fingerprint()) return std::nullopt;
  return Tombstone{.key = {.model = static_cast<int>(model - models.begin()),
                           .id = saved.session(),
                           .owner = saved.owner()},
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
    if (auto tombstone = DecodeTombstone(models_, entry)) found.push_back(*std::move(tombstone));
  }
  entries_until_compaction_ = 2 * limit_ - std::ssize(found);
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

void TombstoneLog::Append(std::vector<Tombstone> tombstones) {
  if (tombstones.empty() || !thread_.joinable()) return;
  const std::lock_guard lock(mutex_);
  std::ranges::move(tombstones, std::back_inserter(unwritten_));
  // The disk has stalled. The server has forgotten all but the latest anyway.
  if (std::ssize(unwritten_) > 2 * limit_) {
    unwritten_.erase(unwritten_.begin(), unwritten_.end() - limit_);
  }
  changed_.notify_one();
}

void TombstoneLog::Run(const std::stop_token& stop) {
  using Clock = std::chrono::steady_clock;
  std::optional<Clock::time_point> sync_due;
  for (bool stopping = false; !stopping;) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, stop, sync_due.value_or(Clock::now() + std::chrono::hours(1)),
                        [this] { return !unwritten_.empty(); });
    stopping = stop.stop_requested();
    const std::vector<Tombstone> batch = std::exchange(unwritten_, {});
    lock.unlock();

    if (!batch.empty() && Write(batch).ok() && !sync_due) {
      sync_due = Clock::now() + std::chrono::seconds(1);
    }
    if (entries_until_compaction_ <= 0) Compact().IgnoreError();
    if (sync_due && (stopping || Clock::now() >= *sync_due)) {
      fdatasync(OpenOrCreate(path_).get());
      SyncFolder(path_.parent_path()).IgnoreError();
      sync_due.reset();
    }
  }
}

absl::Status TombstoneLog::Write(const std::vector<Tombstone>& tombstones) {
  std::string bytes;
  for (const Tombstone& tombstone : tombstones) {
    AppendFramed(EncodeTombstone(models_[tombstone.key.model], tombstone), bytes);
  }
  // Cuts off whatever a crash or a failed write has left after the last intact entry.
  const Descriptor file = OpenOrCreate(path_);
  if (!file.valid() || ftruncate(file.get(), bytes_) != 0) return Cannot("write", path_, errno);
  if (const int error = WriteAt(file, bytes_, std::as_bytes(std::span(bytes)))) {
    return Cannot("write", path_, error);
  }
  bytes_ += std::ssize(bytes);
  entries_until_compaction_ -= std::ssize(tombstones);
  return absl::OkStatus();
}

// Keeps the latest `limit_` entries of the served models, and as many of the others.
absl::Status TombstoneLog::Compact() {
  entries_until_compaction_ = limit_;
  ABSL_ASSIGN_OR_RETURN(const Entries entries, Load());
  std::vector<std::string_view> latest_first;
  int64_t served = 0;
  int64_t others = 0;
  for (const std::string& entry : std::views::reverse(entries)) {
    if (++(DecodeTombstone(models_, entry) ? served : others) <= limit_)
      latest_first.push_back(entry);
  }
  std::string bytes;
  for (const std::string_view entry : std::views::reverse(latest_first)) AppendFramed(entry, bytes);

  const std::string temporary = path_.native() + ".tmp";
  const Descriptor file = OpenOrCreate(temporary, O_TRUNC);
  int error = file.valid() ? WriteAt(file, 0, std::as_bytes(std::span(bytes))) : errno;
  if (error == 0 &&
      (fsync(file.get()) != 0 || std::rename(temporary.c_str(), path_.c_str()) != 0)) {
    error = errno;
  }
  if (error != 0) {
    Unlink(temporary).IgnoreError();
    return Cannot("write", path_, error);
  }
  bytes_ = std::ssize(bytes);
  return absl::OkStatus();
}

// Reads up to the first entry that is torn or damaged, and sets `bytes_` to that place.
absl::StatusOr<TombstoneLog::Entries> TombstoneLog::Load() {
  ABSL_ASSIGN_OR_RETURN(const FileReader file, FileReader::Open(path_));
  std::string bytes(file.size(), '\0');
  ABSL_RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(bytes))));
  Entries entries;
  std::string_view rest = bytes;
  for (EntryFrame frame{}; rest.size() >= sizeof(frame);) {
    std::memcpy(&frame, rest.data(), sizeof(frame));
    const std::string_view entry = rest.substr(sizeof(frame), frame.bytes);
    if (entry.size() != frame.bytes ||
        ChecksumOf(std::as_bytes(std::span(entry))) != frame.checksum) {
      break;
    }
    entries.emplace_back(entry);
    rest.remove_prefix(sizeof(frame) + entry.size());
  }
  bytes_ = std::ssize(bytes) - std::ssize(rest);
  return entries;
}

}  // namespace rondo
