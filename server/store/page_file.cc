#include "server/store/page_file.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/base/checksum.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

// A checksum has a block of the disk to itself. Adding a page then rewrites no block of the pages
// before it, which a loss of power could tear.
using ChecksumBlock = std::array<uint64_t, 4096 / sizeof(uint64_t)>;

fs::path PageFilePath(const fs::path& folder, std::string_view hash, DType dtype) {
  return folder / absl::StrCat(hash, ".", NameOf(dtype));
}

}  // namespace

std::vector<fs::path> PageFile::Find(const fs::path& folder, std::string_view hash) {
  std::vector<fs::path> paths;
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    fs::path path = PageFilePath(folder, hash, dtype);
    // If it cannot be told, then whatever is done with the file will report why.
    if (access(path.c_str(), F_OK) == 0 || errno != ENOENT) paths.push_back(std::move(path));
  }
  return paths;
}

PageFile::PageFile(const fs::path& folder, std::string_view hash, PageLayout layout,
                   uint64_t first_epoch)
    : path_(PageFilePath(folder, hash, layout.dtype)),
      layout_(std::move(layout)),
      first_epoch_(first_epoch) {}

int64_t PageFile::OffsetOf(int64_t page) const {
  return page * (layout_.bytes() + int64_t{sizeof(ChecksumBlock)});
}

absl::Status PageFile::Write(int64_t first, std::span<std::byte* const> pages) const {
  if (pages.empty()) return absl::OkStatus();
  const absl::StatusOr<uint64_t> earlier = ChecksumOfFirst(first);
  if (absl::IsDataLoss(earlier.status())) return absl::NotFoundError(earlier.status().message());
  ABSL_RETURN_IF_ERROR(earlier.status());

  // Never truncated: a save that starts again from page 0 may be writing over committed pages,
  // which is safe only because it writes the same bytes.
  const Descriptor file = OpenOrCreate(path_);
  if (!file.valid()) return Cannot("write", path_, errno);
  ChecksumBlock block = {*earlier};
  int64_t offset = OffsetOf(first);
  for (const std::byte* page : pages) {
    const std::span bytes(page, layout_.bytes());
    block[0] = ChecksumOf(bytes, /*seed=*/block[0]);
    for (const auto piece : {bytes, std::span<const std::byte>(std::as_bytes(std::span(block)))}) {
      if (const int error = WriteAt(file, offset, piece)) return Cannot("write", path_, error);
      offset += std::ssize(piece);
    }
  }
  if (fdatasync(file.get()) != 0) return Cannot("write", path_, errno);
  return first == 0 ? SyncFolder(path_.parent_path()) : absl::OkStatus();
}

absl::Status PageFile::Read(int64_t first, DType dtype, std::span<std::byte* const> pages) const {
  return pages.empty() ? absl::OkStatus() : InFile(path_.native(), ReadPages(first, dtype, pages));
}

absl::Status PageFile::ReadPages(int64_t first, DType dtype,
                                 std::span<std::byte* const> pages) const {
  ABSL_ASSIGN_OR_RETURN(const FileReader file, FileReader::Open(path_));
  ABSL_ASSIGN_OR_RETURN(uint64_t checksum, ReadChecksum(file, first));
  std::vector<std::byte> unconverted(dtype == layout_.dtype ? 0 : layout_.bytes());
  int64_t index = first;
  for (std::byte* const page : pages) {
    const std::span bytes(unconverted.empty() ? page : unconverted.data(), layout_.bytes());
    ABSL_RETURN_IF_ERROR(file.ReadAt(OffsetOf(index), bytes));
    const uint64_t actual = ChecksumOf(bytes, /*seed=*/checksum);
    ABSL_ASSIGN_OR_RETURN(checksum, ReadChecksum(file, index + 1));
    if (actual != checksum) {
      return absl::DataLossError(absl::StrCat("page ", index, " does not match its checksum"));
    }
    if (!unconverted.empty()) {
      ABSL_RETURN_IF_ERROR(layout_.As(dtype).Convert(layout_.dtype, bytes.data(), page));
    }
    ++index;
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> PageFile::ChecksumOfFirst(int64_t count) const {
  if (count == 0) return first_epoch_;
  const absl::StatusOr<FileReader> file = FileReader::Open(path_);
  absl::StatusOr<uint64_t> checksum = file.ok() ? ReadChecksum(*file, count) : file.status();
  if (!checksum.ok()) return InFile(path_.native(), checksum.status());
  return checksum;
}

absl::StatusOr<uint64_t> PageFile::ReadChecksum(const FileReader& file, int64_t count) const {
  if (count == 0) return first_epoch_;
  uint64_t checksum = 0;
  ABSL_RETURN_IF_ERROR(file.ReadAt(OffsetOf(count - 1) + layout_.bytes(),
                                   std::as_writable_bytes(std::span(&checksum, 1))));
  return checksum;
}

}  // namespace rondo
