#include "server/store/snapshot_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/store/snapshot_decoder.h"

namespace rondo {

SnapshotFile::SnapshotFile(FileReader file, safetensors::Header header, int64_t header_bytes)
    : file_(std::move(file)), header_(std::move(header)), header_bytes_(header_bytes) {}

absl::StatusOr<SnapshotFile> SnapshotFile::Open(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(FileReader file, FileReader::Open(path));
  std::vector<std::byte> prefix(std::min(file.size(), safetensors::kLengthBytes));
  ABSL_RETURN_IF_ERROR(file.ReadAt(0, prefix));
  // If the length is bad, the parser will say so.
  const int64_t header_bytes = safetensors::ParseHeaderSize(prefix).value_or(0);
  if (header_bytes > 0 && header_bytes <= file.size()) {
    prefix.resize(header_bytes);
    ABSL_RETURN_IF_ERROR(file.ReadAt(0, prefix));
  }
  ABSL_ASSIGN_OR_RETURN(safetensors::Header header, ParseSnapshotHeader(prefix));
  return SnapshotFile(std::move(file), std::move(header), header_bytes);
}

absl::Status SnapshotFile::CheckSize() const {
  const int64_t bytes = file_.size() - header_bytes_;
  if (bytes == header_.data_bytes) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("the snapshot is ", bytes < header_.data_bytes ? "truncated" : "corrupt",
                   ": it has ", bytes, " bytes of data, not ", header_.data_bytes));
}

absl::Status SnapshotFile::Read(SnapshotLayout layout, std::span<std::byte> state,
                                int64_t first_page, std::span<std::byte* const> pages) const {
  SnapshotDecoder decoder(std::move(layout), state, first_page, header_bytes_);
  std::array<std::byte, 128 << 10> buffer;  // Stays in the cache.
  for (int64_t offset = 0; offset < file_.size(); offset += std::ssize(buffer)) {
    const auto piece = std::span(buffer).first(std::min(std::ssize(buffer), file_.size() - offset));
    ABSL_RETURN_IF_ERROR(file_.ReadAt(offset, piece));
    std::span<const std::byte> unread = piece;
    ABSL_RETURN_IF_ERROR(decoder.Feed(unread));
    while (!unread.empty()) {
      if (pages.empty()) return absl::InternalError("it has more pages than there is room for");
      decoder.GiveRoom(pages.front());
      pages = pages.subspan(1);
      ABSL_RETURN_IF_ERROR(decoder.Feed(unread));
    }
  }
  return decoder.Finish();
}

int WriteSnapshot(const std::filesystem::path& path, SnapshotEncoder encoder,
                  std::span<const std::byte> state, std::span<std::byte* const> pages,
                  int64_t page_bytes) {
  if (std::ssize(encoder.header()) > safetensors::kMaxJsonBytes) return EFBIG;
  std::vector<std::span<const std::byte>> pieces = {std::as_bytes(std::span(encoder.header())),
                                                    state};
  for (std::byte* const page : pages) {
    encoder.AddPage(page);
    pieces.emplace_back(page, page_bytes);
  }
  const std::string trailer = encoder.Trailer();
  pieces.push_back(std::as_bytes(std::span(trailer)));

  const Descriptor file = OpenOrCreate(path, O_TRUNC);
  if (!file.valid()) return errno;
  int64_t offset = 0;
  for (const std::span<const std::byte> piece : pieces) {
    if (const int error = WriteAt(file, offset, piece)) return error;
    offset += std::ssize(piece);
  }
  return fsync(file.get()) == 0 ? 0 : errno;
}

}  // namespace rondo
