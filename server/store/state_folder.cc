#include "server/store/state_folder.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <initializer_list>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/page.h"
#include "server/base/random_id.h"
#include "server/store/file_io.h"
#include "server/store/model_names.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSessionSuffix = ".safetensors";
constexpr std::string_view kTemporarySuffix = ".safetensors.tmp";
constexpr std::string_view kRemovedSuffix = ".removed";
constexpr std::string_view kCleanStopInfix = ".clean-";
constexpr size_t kHashDigits = size_t{2} * SHA256_DIGEST_LENGTH;

// A cryptographic hash, or a client could choose an id whose file is another owner's.
std::string HashOf(std::initializer_list<std::string_view> parts) {
  std::string text;
  for (const std::string_view part : parts) absl::StrAppend(&text, part.size(), ":", part);
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return absl::BytesToHexString(digest);
}

std::string_view HashIn(std::string_view file) { return file.substr(0, kHashDigits); }

// What follows the hash in a file's name. Empty if the name is not one of ours.
std::string_view SuffixOf(std::string_view file) {
  const bool ours =
      file.size() > kHashDigits && std::ranges::all_of(HashIn(file), absl::ascii_isxdigit);
  return ours ? file.substr(kHashDigits) : std::string_view();
}

std::string WithSuffix(std::string_view file, std::string_view suffix) {
  return absl::StrCat(HashIn(file), suffix);
}

// With the fingerprint in it, new weights under an old name never overwrite the old ones' sessions.
std::string FileNameOf(const StoredModel& model, const SessionKey& key) {
  return absl::StrCat(HashOf({model.name, model.fingerprint, key.owner, key.id}), kSessionSuffix);
}

// The marker of a clean stop is an empty file, whose name is this prefix and then the era. An empty
// file cannot be half written, and needs no disk space.
std::string CleanStopPrefix(const StoredModel& model) {
  return absl::StrCat(HashOf({model.name, model.fingerprint}), kCleanStopInfix);
}

}  // namespace

StateFolder::StateFolder(fs::path path, const fs::path& shared_pages,
                         std::vector<StoredModel> models, Descriptor folder, Descriptor lock)
    : path_(std::move(path)),
      pages_path_(shared_pages.empty() ? path_ / kPagesFolder : shared_pages),
      shares_pages_(!shared_pages.empty()),
      models_(std::move(models)),
      folder_(std::move(folder)),
      lock_(std::move(lock)) {
  for (const StoredModel& model : models_) page_layouts_.push_back(model.Layout(0).pages);
}

absl::StatusOr<std::unique_ptr<StateFolder>> StateFolder::Open(const fs::path& path,
                                                               std::vector<StoredModel> models,
                                                               Inventory& inventory,
                                                               const fs::path& shared_pages) {
  ABSL_RETURN_IF_ERROR(CreateFolder(path));
  Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid()) return Cannot("open the state folder", path, errno);
  // A file, since NFS gives an exclusive lock only to a writer. It is never removed: two servers
  // could then each lock a different one.
  Descriptor lock = OpenOrCreate(path / kLockFile);
  if (!lock.valid()) return Cannot("write in the state folder", path, errno);
  ABSL_ASSIGN_OR_RETURN(const bool taken, TryLock(lock, LOCK_EX, path / kLockFile));
  if (!taken) {
    return absl::FailedPreconditionError(
        absl::StrCat("the state folder ", path.native(), " is in use by another server"));
  }

  std::unique_ptr<StateFolder> opened(
      new StateFolder(path, shared_pages, std::move(models), std::move(folder), std::move(lock)));
  if (!std::ranges::all_of(opened->page_layouts_, &PageLayout::empty)) {
    ABSL_RETURN_IF_ERROR(CreateFolder(opened->pages_path_));
  }
  ABSL_ASSIGN_OR_RETURN(inventory, opened->Scan());
  return opened;
}

absl::StatusOr<Inventory> StateFolder::Scan() {
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> files, ListFolder(path_));
  std::ranges::sort(files);
  // Replicas must agree on the names of files, so theirs have been resolved for the whole fleet.
  if (!shares_pages_) {
    ABSL_RETURN_IF_ERROR(ResolveNames(files));
  }

  std::vector<std::string> marks;
  for (const StoredModel& model : models_) {
    eras_.push_back(RandomId());
    const std::string prefix = CleanStopPrefix(model);
    for (const std::string& file : files) {
      if (!file.starts_with(prefix)) continue;
      eras_.back() = file.substr(prefix.size());
      marks.push_back(file);
    }
  }

  Inventory inventory;
  for (const std::string& file : files) {
    if (!IsSessionFile(file)) continue;
    absl::Status status = Classify(path_ / file, inventory);
    // FAILED_PRECONDITION means a draft that the config has turned off, which must not stop the
    // server from starting.
    if (absl::IsDataLoss(status) || absl::IsFailedPrecondition(status)) {
      inventory.damaged.push_back({file, std::move(status)});
    } else if (!status.ok()) {
      // To go on without the session would invite its client to close it, and so to delete it.
      return absl::FailedPreconditionError(absl::StrCat(
          "cannot use the saved session ", (path_ / file).native(), ": ", status.message(),
          ". Fix that, or move the file and its pages out of the state folder"));
    }
  }
  ABSL_RETURN_IF_ERROR(Sweep(files));

  // From here on the sessions can get ahead of their files.
  for (const std::string& mark : marks) ABSL_RETURN_IF_ERROR(Unlink(path_ / mark));
  ABSL_RETURN_IF_ERROR(Sync());
  return inventory;
}

absl::Status StateFolder::ResolveNames(std::span<const std::string> files) {
  std::vector<std::string> session_files;
  std::ranges::copy_if(files, std::back_inserter(session_files), IsSessionFile);
  ABSL_ASSIGN_OR_RETURN(ModelNames names, ModelNames::Read(path_, session_files));
  names.Resolve(models_);
  // A full disk must not stop a start. The next, with the same models, will come to the same names.
  names.Write().IgnoreError();
  return absl::OkStatus();
}

// Adds the file to the sessions or to the foreign files.
absl::Status StateFolder::Classify(const fs::path& path, Inventory& inventory) const {
  ABSL_ASSIGN_OR_RETURN(const SnapshotFile snapshot, SnapshotFile::Open(path));
  const safetensors::Metadata& metadata = snapshot.header().metadata;
  const StoredModel model = ReadStoredModel(metadata);
  const int index = FindStoredModel(models_, model.name, model.fingerprint);
  // The file's name is a hash of the model and the key, so it checks them even if other metadata is
  // damaged.
  if (FileNameOf(model, ReadStoredKey(metadata, index)) != path.filename()) {
    ABSL_RETURN_IF_ERROR(CheckSnapshotMetadata({}, metadata));
    return absl::DataLossError("the file is not of the session that its name stands for");
  }
  if (index == SessionKey::kNoModel) {
    inventory.foreign.push_back({path.filename(), model.name});
    return absl::OkStatus();
  }

  ABSL_ASSIGN_OR_RETURN(SessionHeader header, CheckHeader(snapshot, index));
  const bool same_dtype = header.page_dtype == page_layouts_[index].dtype;
  inventory.sessions.push_back({.file = std::move(header.file),
                                .current = header.era == eras_[index],
                                .reusable_pages = same_dtype ? header.sealed_pages : 0});
  return absl::OkStatus();
}

// `files` are those of the folder, in order.
absl::Status StateFolder::Sweep(std::span<const std::string> files) const {
  ABSL_RETURN_IF_ERROR(Sync());  // The last run may have died between a removal and its sync.
  for (const std::string& file : files) {
    if (SuffixOf(file) != kTemporarySuffix && !IsRemovedFile(file)) continue;
    ABSL_RETURN_IF_ERROR(Unlink(path_ / file));
  }
  if (shares_pages_) return absl::OkStatus();  // Their sessions are in other folders.
  const absl::StatusOr<std::vector<std::string>> page_files = ListFolder(pages_path_);
  if (absl::IsNotFound(page_files.status())) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(page_files.status());
  for (const std::string& file : *page_files) {
    if (SuffixOf(file).empty()) continue;
    if (std::ranges::binary_search(files, WithSuffix(file, kSessionSuffix))) continue;
    ABSL_RETURN_IF_ERROR(RemovePages(pages_path_, file));
  }
  return absl::OkStatus();
}

bool StateFolder::IsSessionFile(std::string_view file) { return SuffixOf(file) == kSessionSuffix; }

bool StateFolder::IsRemovedFile(std::string_view file) { return SuffixOf(file) == kRemovedSuffix; }

absl::Status StateFolder::RemovePages(const fs::path& pages, std::string_view file) {
  for (const fs::path& path : PageFile::Find(pages, HashIn(file))) {
    ABSL_RETURN_IF_ERROR(Unlink(path));
  }
  return absl::OkStatus();
}

std::string StateFolder::FileOf(const SessionKey& key) const {
  return FileNameOf(models_[key.model], key);
}

PageFile StateFolder::PagesOf(const SessionFile& file, DType dtype) const {
  return {pages_path_, HashIn(FileOf(file.key)), page_layouts_[file.key.model].As(dtype),
          Number(file.record.first_epoch)};
}

absl::StatusOr<SessionHeader> StateFolder::CheckHeader(const SnapshotFile& snapshot,
                                                       int model) const {
  ABSL_ASSIGN_OR_RETURN(SessionHeader header,
                        DecodeSessionHeader(models_[model], model, snapshot.header()));
  ABSL_RETURN_IF_ERROR(snapshot.CheckSize());
  if (header.sealed_pages == 0) return header;
  const PageFile pages = PagesOf(header.file, header.page_dtype);
  ABSL_ASSIGN_OR_RETURN(const uint64_t checksum, pages.ChecksumOfFirst(header.sealed_pages));
  if (checksum == header.sealed_checksum) return header;
  return absl::DataLossError(
      absl::StrCat(pages.path().native(), " does not hold the pages that were saved"));
}

absl::StatusOr<FolderContents::Found> StateFolder::Inspect(const fs::path& path) const {
  Inventory inventory;
  ABSL_RETURN_IF_ERROR(Classify(path, inventory));
  if (inventory.sessions.empty())
    return absl::FailedPreconditionError("its model is not served here");
  return std::move(inventory.sessions.front());
}

absl::Status StateFolder::Run(const DiskJob& job) const {
  if (job.kind == DiskJob::Kind::kRead) return InFile(FileOf(job.file.key), Read(job));
  ABSL_RETURN_IF_ERROR(CheckStillOwner());
  return job.kind == DiskJob::Kind::kWrite ? Write(job) : Remove(job.file.key);
}

// Peers remove the folder of a replica that they take for dead. Its sessions' pages are then
// theirs, and it must not write to them.
absl::Status StateFolder::CheckStillOwner() const {
  if (!shares_pages_ || access((path_ / kLockFile).c_str(), F_OK) == 0) return absl::OkStatus();
  return absl::UnavailableError(Cannot("find the lock of", path_, errno).message());
}

absl::Status StateFolder::Write(const DiskJob& job) const {
  const PageFile pages = PagesOf(job.file, page_layouts_[job.file.key.model].dtype);
  ABSL_RETURN_IF_ERROR(pages.Write(job.first_page, job.sealed));
  if (job.state == nullptr) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Commit(job, pages));
  if (page_layouts_[job.file.key.model].empty()) return absl::OkStatus();

  for (const fs::path& path : PageFile::Find(pages_path_, HashIn(FileOf(job.file.key)))) {
    if (path == pages.path()) continue;
    // Pages in another dtype. Until the commit is synced, the session's old file may need them.
    ABSL_RETURN_IF_ERROR(Sync());
    ABSL_RETURN_IF_ERROR(Unlink(path));
  }
  return absl::OkStatus();
}

// Replaces the session's file in one step, or fails and leaves it as it was.
absl::Status StateFolder::Commit(const DiskJob& job, const PageFile& pages) const {
  const int index = job.file.key.model;
  const PageLayout& layout = page_layouts_[index];
  const PageCounts counts = layout.At(Number(job.file.position), job.file.draft_tokens);
  SessionHeader header{.file = job.file, .era = eras_[index], .sealed_pages = counts.sealed};
  const absl::StatusOr<uint64_t> checksum = pages.ChecksumOfFirst(header.sealed_pages);
  if (absl::IsDataLoss(checksum.status())) return absl::NotFoundError(checksum.status().message());
  ABSL_ASSIGN_OR_RETURN(header.sealed_checksum, checksum);
  if (counts.sealed + std::ssize(job.tail) != counts.held) {
    return absl::InternalError("a save does not have the pages of its position");
  }

  const std::string name = FileOf(job.file.key);
  const fs::path temporary = path_ / WithSuffix(name, kTemporarySuffix);
  const std::span state(job.state, StateBytes(models_[index].program, job.file.draft_tokens));
  int error = WriteSnapshot(temporary, EncodeSession(models_[index], header, state), state,
                            job.tail, layout.bytes());
  if (error == 0 && std::rename(temporary.c_str(), (path_ / name).c_str()) != 0) error = errno;
  if (error == 0) return absl::OkStatus();
  Unlink(temporary).IgnoreError();  // The next start sweeps it.
  return Cannot("write", path_ / name, error);
}

absl::Status StateFolder::Read(const DiskJob& job) const {
  const SessionFile& wanted = job.file;
  const int index = wanted.key.model;
  ABSL_ASSIGN_OR_RETURN(const SnapshotFile snapshot,
                        SnapshotFile::Open(path_ / FileOf(wanted.key)));
  ABSL_ASSIGN_OR_RETURN(const SessionHeader header, CheckHeader(snapshot, index));
  const SessionFile& found = header.file;
  const bool has_state = job.state != nullptr;
  if (has_state && found.position != wanted.position) {
    return absl::DataLossError(absl::StrCat("the file is at position ", found.position,
                                            ", but was saved at ", wanted.position));
  }
  if (found.key != wanted.key || (has_state && found.draft_tokens != wanted.draft_tokens) ||
      (!job.sealed.empty() && job.first_page + std::ssize(job.sealed) > header.sealed_pages)) {
    return absl::DataLossError("the file is not the one that was saved");
  }
  if (has_state) {
    const std::span state(job.state, StateBytes(models_[index].program, found.draft_tokens));
    ABSL_RETURN_IF_ERROR(snapshot.Read(models_[index].Layout(found.draft_tokens), state,
                                       header.sealed_pages, job.tail));
  }
  return PagesOf(found, header.page_dtype)
      .Read(job.first_page, page_layouts_[index].dtype, job.sealed);
}

// The session's file must go before its pages, or a crash in between would leave it damaged. It is
// first renamed to *.removed, which tells whoever cleans up after such a crash to delete the pages.
absl::Status StateFolder::Remove(const SessionKey& key) const {
  const std::string name = FileOf(key);
  if (page_layouts_[key.model].empty()) return Unlink(path_ / name);
  const fs::path removed = path_ / WithSuffix(name, kRemovedSuffix);
  if (std::rename((path_ / name).c_str(), removed.c_str()) != 0 && errno != ENOENT) {
    return Cannot("remove", path_ / name, errno);
  }
  if (!PageFile::Find(pages_path_, HashIn(name)).empty()) {
    ABSL_RETURN_IF_ERROR(Sync());
    ABSL_RETURN_IF_ERROR(RemovePages(pages_path_, name));
  }
  return Unlink(removed);
}

absl::Status StateFolder::Sync() const {
  return fsync(folder_.get()) == 0 ? absl::OkStatus() : Cannot("sync", path_, errno);
}

absl::Status StateFolder::MarkCleanStop() const {
  ABSL_RETURN_IF_ERROR(Sync());  // No mark may reach the disk before a file that it vouches for.
  for (size_t index = 0; index < models_.size(); ++index) {
    const Descriptor mark = OpenOrCreate(path_ / (CleanStopPrefix(models_[index]) + eras_[index]));
    if (!mark.valid()) return Cannot("mark a clean stop in", path_, errno);
  }
  return Sync();
}

}  // namespace rondo
