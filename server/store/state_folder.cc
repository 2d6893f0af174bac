#include "server/store/state_folder.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <initializer_list>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSessionSuffix = ".safetensors";
constexpr std::string_view kTemporarySuffix = ".safetensors.tmp";
constexpr std::string_view kCleanStopInfix = ".clean-";
constexpr size_t kHashDigits = size_t{2} * SHA256_DIGEST_LENGTH;
constexpr mode_t kOwnerOnly = S_IRUSR | S_IWUSR;

// A cryptographic hash, or a client could choose an id whose file is another owner's.
std::string HashOf(std::initializer_list<std::string_view> parts) {
  std::string text;
  for (const std::string_view part : parts) absl::StrAppend(&text, part.size(), ":", part);
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return absl::BytesToHexString(digest);
}

// What follows the hash in a file's name. Empty if the name is not one of ours.
std::string_view SuffixOf(std::string_view file) {
  const bool ours = file.size() > kHashDigits &&
                    std::ranges::all_of(file.substr(0, kHashDigits), absl::ascii_isxdigit);
  return ours ? file.substr(kHashDigits) : std::string_view();
}

// With the fingerprint in it, new weights under an old name never overwrite the old ones' sessions.
std::string SessionFile(const SessionLabel& label) {
  return absl::StrCat(HashOf({label.model, label.fingerprint, label.owner, label.id}),
                      kSessionSuffix);
}

// The era follows. It is in the name of an empty file, which cannot be torn and needs no space.
std::string CleanStopPrefix(const StoredModel& model) {
  return absl::StrCat(HashOf({model.name, model.fingerprint}), kCleanStopInfix);
}

absl::Status Cannot(std::string_view verb, const fs::path& path, int error) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", path.native()));
}

// Returns 0 or an errno.
int WriteAll(const Descriptor& file, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(file.get(), bytes.data(), bytes.size()));
    if (count < 0) return errno;
    bytes = bytes.subspan(count);
  }
  return 0;
}

// A session's file, open for reading. Errors do not name it.
class Reader {
 public:
  static absl::StatusOr<Reader> Open(const Descriptor& folder, const std::string& name) {
    // Without O_NONBLOCK, a named pipe would wait for a writer.
    Descriptor file(openat(folder.get(), name.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file.valid() && errno == ENOENT) return absl::DataLossError("the file is missing");
    struct stat info{};
    if (!file.valid() || fstat(file.get(), &info) != 0) return Failure();
    if (!S_ISREG(info.st_mode)) return absl::DataLossError("not a regular file");
    return Reader(std::move(file), info.st_size);
  }

  absl::StatusOr<safetensors::Header> ReadHeader() {
    std::vector<std::byte> prefix(std::min(size_, safetensors::kLengthBytes));
    ABSL_RETURN_IF_ERROR(ReadAt(0, prefix));
    // If the length is bad, the parser will say so.
    header_bytes_ = safetensors::ParseHeaderSize(prefix).value_or(0);
    if (header_bytes_ > 0 && header_bytes_ <= size_) {
      prefix.resize(header_bytes_);
      ABSL_RETURN_IF_ERROR(ReadAt(0, prefix));
    }
    return ParseSnapshotHeader(prefix);
  }

  // These two come after ReadHeader.
  absl::Status CheckSize(const safetensors::Header& header) const {
    const int64_t bytes = size_ - header_bytes_;
    if (bytes == header.data_bytes) return absl::OkStatus();
    return absl::DataLossError(
        absl::StrCat("the snapshot is ", bytes < header.data_bytes ? "truncated" : "corrupt",
                     ": it has ", bytes, " bytes of data, not ", header.data_bytes));
  }

  absl::Status ReadState(SnapshotLayout layout, std::span<std::byte> state) const {
    SnapshotDecoder decoder(std::move(layout), state, header_bytes_);
    std::array<std::byte, 128 << 10> buffer;  // Stays in the cache.
    for (int64_t offset = 0; offset < size_; offset += std::ssize(buffer)) {
      const auto piece = std::span(buffer).first(std::min(std::ssize(buffer), size_ - offset));
      ABSL_RETURN_IF_ERROR(ReadAt(offset, piece));
      ABSL_RETURN_IF_ERROR(decoder.Feed(piece));
    }
    return decoder.Finish().status();
  }

 private:
  Reader(Descriptor file, int64_t size) : file_(std::move(file)), size_(size) {}

  static absl::Status Failure() {
    return absl::UnavailableError(absl::ErrnoToStatus(errno, "cannot read it").message());
  }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t count =
          TEMP_FAILURE_RETRY(pread(file_.get(), bytes.data(), bytes.size(), offset));
      if (count < 0) return Failure();
      if (count == 0) return absl::DataLossError("the snapshot is truncated");
      bytes = bytes.subspan(count);
      offset += count;
    }
    return absl::OkStatus();
  }

  Descriptor file_;
  int64_t size_;
  int64_t header_bytes_ = 0;
};

}  // namespace

absl::Status CreateFolder(const fs::path& path) {
  if (access(path.c_str(), F_OK) == 0) return absl::OkStatus();
  const fs::path parent = path.has_parent_path() ? path.parent_path() : ".";
  if (parent != path) {
    ABSL_RETURN_IF_ERROR(CreateFolder(parent));
  }
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) return Cannot("create", path, errno);
  const Descriptor above(open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!above.valid() || fsync(above.get()) != 0) return Cannot("sync", parent, errno);
  return absl::OkStatus();
}

StateFolder::StateFolder(fs::path path, std::vector<StoredModel> models, Descriptor folder,
                         Descriptor lock)
    : path_(std::move(path)),
      models_(std::move(models)),
      folder_(std::move(folder)),
      lock_(std::move(lock)) {}

absl::StatusOr<std::unique_ptr<StateFolder>> StateFolder::Open(const fs::path& path,
                                                               std::vector<StoredModel> models,
                                                               Inventory& inventory) {
  ABSL_RETURN_IF_ERROR(CreateFolder(path));
  Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid()) return Cannot("open the state folder", path, errno);
  // A file, since NFS gives an exclusive lock only to a writer. It is never removed: two servers
  // could then each lock a different one.
  Descriptor lock(openat(folder.get(), kLockFile, O_RDWR | O_CREAT | O_CLOEXEC, kOwnerOnly));
  if (!lock.valid()) return Cannot("write in the state folder", path, errno);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return Cannot("lock the state folder", path, errno);
    return absl::FailedPreconditionError(
        absl::StrCat("the state folder ", path.native(), " is in use by another server"));
  }

  std::unique_ptr<StateFolder> opened(
      new StateFolder(path, std::move(models), std::move(folder), std::move(lock)));
  ABSL_ASSIGN_OR_RETURN(inventory, opened->Scan());
  return opened;
}

absl::StatusOr<Inventory> StateFolder::Scan() {
  std::vector<std::string> files;
  std::error_code error;
  for (fs::directory_iterator entry(path_, error); entry != fs::end(entry);
       entry.increment(error)) {
    files.push_back(entry->path().filename());
  }
  if (error) return Cannot("list", path_, error.value());

  absl::BitGen random;
  std::vector<std::string> marks;
  for (const StoredModel& model : models_) {
    eras_.push_back(absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16)));
    const std::string prefix = CleanStopPrefix(model);
    for (const std::string& file : files) {
      if (!file.starts_with(prefix)) continue;
      eras_.back() = file.substr(prefix.size());
      marks.push_back(file);
    }
  }

  Inventory inventory;
  for (const std::string& file : files) {
    if (SuffixOf(file) == kTemporarySuffix) {
      ABSL_RETURN_IF_ERROR(Unlink(file));
    }
    if (IsSessionFile(file)) Classify(file, inventory);
  }

  // From here on the sessions can get ahead of their files.
  for (const std::string& mark : marks) ABSL_RETURN_IF_ERROR(Unlink(mark));
  ABSL_RETURN_IF_ERROR(Sync());
  return inventory;
}

bool StateFolder::IsSessionFile(std::string_view file) { return SuffixOf(file) == kSessionSuffix; }

absl::StatusOr<SavedSession> StateFolder::Inspect(const fs::path& path) const {
  Inventory inventory;
  Classify(path, inventory);
  if (!inventory.sessions.empty()) return std::move(inventory.sessions.front().session);
  if (!inventory.unreadable.empty()) return inventory.unreadable.front().cause;
  return absl::FailedPreconditionError("its model is not served here");
}

void StateFolder::Classify(const fs::path& path, Inventory& inventory) const {
  const std::string file = path.filename();
  std::optional<SessionName> name;
  const absl::Status status = [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(Reader reader, Reader::Open(folder_, path));
    ABSL_ASSIGN_OR_RETURN(const safetensors::Header header, reader.ReadHeader());
    const SessionLabel label = ReadSessionLabel(header.metadata);
    // The file's name vouches for the label, even when the checksum does not.
    if (SessionFile(label) != file) {
      ABSL_RETURN_IF_ERROR(CheckSnapshotMetadata(header.metadata));
      return absl::DataLossError("the file is not of the session that its name stands for");
    }
    const auto model = std::ranges::find(models_, label.model, &StoredModel::name);
    if (model == models_.end() || model->fingerprint != label.fingerprint) {
      inventory.foreign.push_back({file, label.model});
      return absl::OkStatus();
    }

    const int index = model - models_.begin();
    name = {index, label.owner, label.id};
    ABSL_ASSIGN_OR_RETURN(SavedSession session, DecodeSessionHeader(*model, index, header));
    ABSL_RETURN_IF_ERROR(reader.CheckSize(header));
    inventory.sessions.push_back({std::move(session), label.era == eras_[index]});
    return absl::OkStatus();
  }();
  if (!status.ok()) inventory.unreadable.push_back({file, std::move(name), status});
}

std::string StateFolder::FileOf(const SessionName& name) const {
  const StoredModel& model = models_[name.model];
  return SessionFile({model.name, model.fingerprint, name.owner, name.id});
}

absl::Status StateFolder::Write(const SavedSession& session, const std::byte* state) const {
  const int index = session.name.model;
  const std::span data(state, StateBytes(models_[index].program, session.draft_tokens));
  const std::string header = EncodeSessionHeader(models_[index], session, eras_[index], data);
  const std::string name = FileOf(session.name);
  if (std::ssize(header) > safetensors::kMaxJsonBytes) return Cannot("write", path_ / name, EFBIG);

  const std::string temporary = absl::StrCat(name.substr(0, kHashDigits), kTemporarySuffix);
  const int folder = folder_.get();
  const Descriptor file(
      openat(folder, temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, kOwnerOnly));
  int error = file.valid() ? WriteAll(file, std::as_bytes(std::span(header))) : errno;
  if (error == 0) error = WriteAll(file, data);
  if (error == 0 && fsync(file.get()) != 0) error = errno;
  if (error == 0 && renameat(folder, temporary.c_str(), folder, name.c_str()) != 0) error = errno;
  if (error == 0) return absl::OkStatus();
  Unlink(temporary).IgnoreError();  // The next start sweeps it.
  return Cannot("write", path_ / name, error);
}

absl::StatusOr<SavedSession> StateFolder::Read(const SessionName& name,
                                               std::span<std::byte> state) const {
  const StoredModel& model = models_[name.model];
  const std::string file = FileOf(name);
  absl::StatusOr<SavedSession> result = [&]() -> absl::StatusOr<SavedSession> {
    ABSL_ASSIGN_OR_RETURN(Reader reader, Reader::Open(folder_, file));
    ABSL_ASSIGN_OR_RETURN(const safetensors::Header header, reader.ReadHeader());
    ABSL_ASSIGN_OR_RETURN(SavedSession session, DecodeSessionHeader(model, name.model, header));
    if (session.name != name || header.data_bytes != std::ssize(state)) {
      return absl::DataLossError("the file is not the one that was saved");
    }
    ABSL_RETURN_IF_ERROR(reader.ReadState(model.Layout(session.draft_tokens), state));
    return session;
  }();
  if (result.ok()) return result;
  const std::string message = absl::StrCat(file, ": ", result.status().message());
  return absl::IsUnavailable(result.status()) ? absl::UnavailableError(message)
                                              : absl::DataLossError(message);
}

absl::Status StateFolder::Remove(const SessionName& name) const { return Unlink(FileOf(name)); }

absl::Status StateFolder::Unlink(const std::string& file) const {
  if (unlinkat(folder_.get(), file.c_str(), 0) == 0 || errno == ENOENT) return absl::OkStatus();
  const int error = errno;
  return Cannot("remove", path_ / file, error);
}

absl::Status StateFolder::Sync() const {
  return fsync(folder_.get()) == 0 ? absl::OkStatus() : Cannot("sync", path_, errno);
}

absl::Status StateFolder::MarkCleanStop() const {
  ABSL_RETURN_IF_ERROR(Sync());  // No mark may reach the disk before a file that it vouches for.
  for (size_t index = 0; index < models_.size(); ++index) {
    const std::string name = CleanStopPrefix(models_[index]) + eras_[index];
    const Descriptor mark(
        openat(folder_.get(), name.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, kOwnerOnly));
    if (!mark.valid()) return Cannot("mark a clean stop in", path_, errno);
  }
  return Sync();
}

}  // namespace rondo
