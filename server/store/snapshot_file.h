// A snapshot on the disk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "safetensors/header.h"
#include "server/store/file_io.h"
#include "server/store/snapshot.h"

namespace rondo {

// Open for reading, with its header parsed but not checked. Errors do not name the file.
class SnapshotFile {
 public:
  static absl::StatusOr<SnapshotFile> Open(const std::filesystem::path& path);

  const safetensors::Header& header() const { return header_; }
  absl::Status CheckSize() const;

  // `pages` has room for each of the file's, which start with `first_page`.
  absl::Status Read(SnapshotLayout layout, std::span<std::byte> state, int64_t first_page,
                    std::span<std::byte* const> pages) const;

 private:
  SnapshotFile(FileReader file, safetensors::Header header, int64_t header_bytes);

  FileReader file_;
  safetensors::Header header_;
  int64_t header_bytes_;
};

// Writes and syncs a file, and returns 0 or an errno. The encoder was made for this `state`.
int WriteSnapshot(const std::filesystem::path& path, SnapshotEncoder encoder,
                  std::span<const std::byte> state, std::span<std::byte* const> pages,
                  int64_t page_bytes);

}  // namespace rondo
