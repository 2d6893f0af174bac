#include "server/store/file_io.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

absl::Status ReadFailure() {
  return absl::UnavailableError(absl::ErrnoToStatus(errno, "cannot read it").message());
}

absl::Status CreateFolders(const fs::path& path) {
  if (access(path.c_str(), F_OK) == 0) return absl::OkStatus();
  const fs::path parent = path.has_parent_path() ? path.parent_path() : ".";
  if (parent != path) {
    ABSL_RETURN_IF_ERROR(CreateFolders(parent));
  }
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) return Cannot("create", path, errno);
  return SyncFolder(parent);
}

}  // namespace

absl::Status Cannot(std::string_view verb, const fs::path& path, int error) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", path.native()));
}

absl::Status CreateFolder(const fs::path& path) {
  ABSL_RETURN_IF_ERROR(CreateFolders(path));
  // Asking needs no free space, as a trial would, and a full disk must not stop a start.
  if (faccessat(AT_FDCWD, (path / ".").c_str(), W_OK, AT_EACCESS) == 0) return absl::OkStatus();
  return Cannot("write in", path, errno);
}

absl::StatusOr<std::vector<std::string>> ListFolder(const fs::path& path, size_t limit) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(path, error); entry != fs::end(entry) && names.size() < limit;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) return Cannot("list", path, error.value());
  return names;
}

absl::Status SyncFolder(const fs::path& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.valid() && fsync(folder.get()) == 0) return absl::OkStatus();
  return Cannot("sync", path, errno);
}

absl::Status Unlink(const fs::path& path) {
  if (unlink(path.c_str()) == 0 || errno == ENOENT) return absl::OkStatus();
  return Cannot("remove", path, errno);
}

Descriptor OpenOrCreate(const fs::path& path, int flags) {
  return Descriptor(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | flags, S_IRUSR | S_IWUSR));
}

absl::StatusOr<bool> TryLock(const Descriptor& file, int kind, const fs::path& path) {
  if (flock(file.get(), kind | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  return Cannot("lock", path, errno);
}

int WriteAt(const Descriptor& file, int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pwrite(file.get(), bytes.data(), bytes.size(), offset));
    if (count < 0) return errno;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return 0;
}

FileReader::FileReader(Descriptor file, int64_t size) : file_(std::move(file)), size_(size) {}

absl::StatusOr<FileReader> FileReader::Open(const fs::path& path) {
  // Without O_NONBLOCK, a named pipe would wait for a writer.
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.valid() && errno == ENOENT) return absl::DataLossError("the file is missing");
  struct stat info{};
  if (!file.valid() || fstat(file.get(), &info) != 0) return ReadFailure();
  if (!S_ISREG(info.st_mode)) return absl::DataLossError("not a regular file");
  return FileReader(std::move(file), info.st_size);
}

absl::Status FileReader::ReadAt(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(file_.get(), bytes.data(), bytes.size(), offset));
    if (count < 0) return ReadFailure();
    if (count == 0) return absl::DataLossError("the file is truncated");
    bytes = bytes.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadWholeFile(const fs::path& path) {
  ABSL_ASSIGN_OR_RETURN(const FileReader file, FileReader::Open(path));
  std::string bytes(file.size(), '\0');
  ABSL_RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

absl::Status ReplaceFile(const fs::path& path, std::string_view bytes) {
  const std::string temporary = path.native() + ".tmp";
  const Descriptor file = OpenOrCreate(temporary, O_TRUNC);
  int error = file.valid() ? WriteAt(file, 0, std::as_bytes(std::span(bytes))) : errno;
  if (error == 0 && (fsync(file.get()) != 0 || std::rename(temporary.c_str(), path.c_str()) != 0)) {
    error = errno;
  }
  if (error == 0) return absl::OkStatus();
  Unlink(temporary).IgnoreError();
  return Cannot("write", path, error);
}

absl::Status InFile(std::string_view file, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(file, ": ", status.message()));
}

}  // namespace rondo
