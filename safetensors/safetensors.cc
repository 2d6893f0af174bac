#include "safetensors/safetensors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <ranges>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "safetensors/header.h"

namespace rondo::safetensors {
namespace {

namespace fs = std::filesystem;

absl::Status ReadError(const fs::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot read ", path.native()));
}

absl::Status WriteError(const fs::path& path, int error = errno) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot write ", path.native()));
}

absl::Status Invalid(const fs::path& path, std::string_view cause) {
  return absl::InvalidArgumentError(absl::StrCat(path.native(), ": ", cause));
}

}  // namespace

absl::StatusOr<File> File::Open(const fs::path& path) {
  // Without O_NONBLOCK, a named pipe would wait for a writer before it could be refused.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return ReadError(path);
  const absl::Cleanup close_descriptor = [descriptor] { close(descriptor); };

  struct stat info{};
  if (fstat(descriptor, &info) != 0) return ReadError(path);
  if (!S_ISREG(info.st_mode)) return Invalid(path, "not a regular file");
  const size_t size = info.st_size;
  if (size == 0) return Invalid(path, "the file is empty");
  void* const address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (address == MAP_FAILED) return ReadError(path);

  File file;
  file.path_ = path;
  file.size_ = size;
  file.mapping_.reset(static_cast<std::byte*>(address), [size](void* map) { munmap(map, size); });
  absl::StatusOr<Contents> contents = Parse({file.mapping_.get(), size});
  if (!contents.ok()) return Invalid(path, contents.status().message());
  file.tensors_ = std::move(contents->tensors);
  file.metadata_ = std::move(contents->metadata);
  return file;
}

absl::StatusOr<Tensor> File::Find(std::string_view name) const {
  if (const auto found = tensors_.find(name); found != tensors_.end()) return found->second;
  return absl::NotFoundError(absl::StrCat(path_.native(), ": no tensor '", name, "' among [",
                                          absl::StrJoin(std::views::keys(tensors_), ", "), "]"));
}

void File::ReleasePages() const {
  madvise(const_cast<std::byte*>(mapping_.get()), size_, MADV_DONTNEED);
}

void Writer::Discard::operator()(std::FILE* stream) const {
  std::fclose(stream);
  if (!temporary.empty()) unlink(temporary.c_str());
}

Writer::Writer(fs::path path, std::unique_ptr<std::FILE, Discard> stream)
    : path_(std::move(path)), stream_(std::move(stream)) {}

absl::StatusOr<Writer> Writer::Create(const fs::path& path, int64_t data_bytes) {
  struct stat existing{};
  const bool exists = stat(path.c_str(), &existing) == 0;
  if (!path.has_filename() || (exists && !S_ISREG(existing.st_mode))) {
    std::FILE* const stream = std::fopen(path.c_str(), "wbe");
    if (stream == nullptr) return WriteError(path);
    return Writer(path, {stream, Discard{}});
  }

  // Replace the file that a link points to, not the link.
  std::error_code error;
  const fs::path target = fs::weakly_canonical(path, error);
  if (error) return WriteError(path, error.value());
  const fs::path temporary =
      target.parent_path() / absl::StrCat(".rondo-", absl::Hex(std::random_device()()), ".tmp");
  std::FILE* const stream = std::fopen(temporary.c_str(), "wbxe");
  if (stream == nullptr) return WriteError(path);
  Writer writer(target, {stream, Discard{temporary}});

  if (exists && fchmod(fileno(stream), existing.st_mode & ACCESSPERMS) != 0) {
    return WriteError(path);
  }
  if (data_bytes > 0) {
    constexpr int64_t kRoomForHeader = 4096;
    const int result = posix_fallocate(fileno(stream), 0, kRoomForHeader + data_bytes);
    if (result != 0) return WriteError(path, result);
  }
  return writer;
}

absl::Status Writer::Commit(const Tensors& tensors, const Metadata& metadata) && {
  const absl::StatusOr<std::string> header = FormatHeader(tensors, metadata);
  if (!header.ok()) return Invalid(path_, header.status().message());
  ABSL_RETURN_IF_ERROR(Append(std::as_bytes(std::span(*header))));
  for (const auto& [name, tensor] : tensors) ABSL_RETURN_IF_ERROR(Append(tensor.data));
  return std::move(*this).Commit();
}

absl::Status Writer::Append(std::span<const std::byte> bytes) {
  const bool ok = bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, stream_.get()) == 1;
  return ok ? absl::OkStatus() : WriteError(path_);
}

absl::Status Writer::Commit() && {
  auto stream = std::move(stream_);
  if (std::ferror(stream.get()) != 0) return WriteError(path_, EIO);  // An Append has failed.
  if (std::fflush(stream.get()) != 0) return WriteError(path_);

  fs::path& temporary = stream.get_deleter().temporary;
  if (temporary.empty()) return absl::OkStatus();
  // Truncating returns what Create claimed in excess.
  const int descriptor = fileno(stream.get());
  if (ftruncate(descriptor, ftello(stream.get())) != 0 || fsync(descriptor) != 0 ||
      std::rename(temporary.c_str(), path_.c_str()) != 0) {
    return WriteError(path_);
  }
  temporary.clear();
  return absl::OkStatus();
}

absl::Status Write(const fs::path& path, const Tensors& tensors, const Metadata& metadata) {
  ABSL_ASSIGN_OR_RETURN(Writer writer, Writer::Create(path));
  return std::move(writer).Commit(tensors, metadata);
}

}  // namespace rondo::safetensors
