#include "server/engine/disk.h"

#include <cstddef>
#include <optional>

#include "server/engine/record_codec.h"

namespace rondo {
namespace {

SessionName NameOf(const SessionKey& key) {
  return {.model = key.model, .owner = key.owner, .id = key.id};
}

absl::StatusOr<SessionFile> Decode(const SavedSession& session) {
  std::optional<SessionRecord> record = DecodeRecord(session.record);
  if (!record) return absl::UnimplementedError("its record is malformed, or of a newer version");
  const SessionName& name = session.name;
  return SessionFile{.key = {.model = name.model, .id = name.id, .owner = name.owner},
                     .position = Position{session.position},
                     .draft_tokens = session.draft_tokens,
                     .record = *std::move(record)};
}

}  // namespace

Disk::Disk(std::unique_ptr<StateFolder> folder, std::vector<Program> programs, Inventory& inventory)
    : folder_(std::move(folder)), programs_(std::move(programs)), queue_(*folder_) {
  std::erase_if(inventory.sessions, [&](const Inventory::Found& found) {
    const SessionName& name = found.session.name;
    absl::StatusOr<SessionFile> file = Decode(found.session);
    if (!file.ok()) {
      inventory.unreadable.push_back(
          {.file = folder_->FileOf(name), .session = name, .cause = file.status()});
      return true;
    }
    contents_.sessions.push_back({.file = *std::move(file), .current = found.current});
    return false;
  });
  for (const Inventory::Unreadable& unreadable : inventory.unreadable) {
    contents_.unusable.push_back(unreadable.file);
  }
  contents_.file_name = [this](const SessionKey& key) { return FileOf(key); };
}

std::string Disk::FileOf(const SessionKey& key) const { return folder_->FileOf(NameOf(key)); }

absl::StatusOr<SessionFile> Disk::Inspect(const std::filesystem::path& file) const {
  const absl::StatusOr<SavedSession> session = folder_->Inspect(file);
  return session.ok() ? Decode(*session) : session.status();
}

void Disk::Start(const DiskJob& job, DiskQueue::Done done) {
  const SessionFile& file = job.file;
  // It owns nothing: the scheduler keeps the memory for the job until it hears of the end.
  std::shared_ptr<std::byte> state(std::shared_ptr<void>(), job.state);
  switch (job.kind) {
    case DiskJob::Kind::kWrite:
      return queue_.Write({.name = NameOf(file.key),
                           .position = Number(file.position),
                           .draft_tokens = file.draft_tokens,
                           .record = EncodeRecord(file.record)},
                          std::move(state), std::move(done));
    case DiskJob::Kind::kRead:
      return queue_.Read(NameOf(file.key), Number(file.position), std::move(state),
                         StateBytes(programs_[file.key.model], file.draft_tokens), std::move(done));
    case DiskJob::Kind::kRemove:
      return queue_.Remove(NameOf(file.key), std::move(done));
  }
}

}  // namespace rondo
