#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/store/file_io.h"
#include "server/store/page_layout.h"

namespace rondo {

// The sealed pages of one session, in a file that only grows. Each page is followed by its
// checksum, whose seed is the checksum before it, or for the first page the session's first epoch.
// So the last one, which the session's own file records, vouches for every page, their order and
// whose they are. Pages past it were left by a save that never committed, and the next save writes
// over them.
//
// The dtype is part of the file's name. A save at another dtype therefore starts a file of its own,
// and leaves the old one whole until it has committed.
//
// This object holds nothing open. Its members wait for the disk, and read as a FileReader does.
class PageFile {
 public:
  // Lists a session's page files, of any dtype. `hash` starts the names of all of its files.
  static std::vector<std::filesystem::path> Find(const std::filesystem::path& folder,
                                                 std::string_view hash);

  PageFile(const std::filesystem::path& folder, std::string_view hash, PageLayout layout,
           uint64_t first_epoch);

  const std::filesystem::path& path() const { return path_; }

  // Writes and syncs consecutive pages. NOT_FOUND means that those before them are not there.
  absl::Status Write(int64_t first, std::span<std::byte* const> pages) const;

  // Checks the pages, and converts them to `dtype`.
  absl::Status Read(int64_t first, DType dtype, std::span<std::byte* const> pages) const;

  // The checksum that vouches for the first `count` pages.
  absl::StatusOr<uint64_t> ChecksumOfFirst(int64_t count) const;

 private:
  int64_t OffsetOf(int64_t page) const;
  absl::StatusOr<uint64_t> ReadChecksum(const FileReader& file, int64_t count) const;
  absl::Status ReadPages(int64_t first, DType dtype, std::span<std::byte* const> pages) const;

  const std::filesystem::path path_;
  const PageLayout layout_;
  const uint64_t first_epoch_;
};

}  // namespace rondo
