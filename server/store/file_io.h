// The system calls behind a state folder, with statuses. All of them wait for the disk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/base/descriptor.h"

namespace rondo {

// "cannot VERB PATH: CAUSE", with the code that goes with the errno.
absl::Status Cannot(std::string_view verb, const std::filesystem::path& path, int error);

// Creates a folder and those above it, durably, for this user alone. Fails if one that is already
// there cannot be written.
absl::Status CreateFolder(const std::filesystem::path& path);

absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& path,
                                                    size_t limit = SIZE_MAX);

// Makes the folder's creations, renames and removals survive a loss of power.
absl::Status SyncFolder(const std::filesystem::path& path);

// Succeeds if there is no such file.
absl::Status Unlink(const std::filesystem::path& path);

// Creates the file for this user alone, if need be. `flags` are added to those of open(2).
Descriptor OpenOrCreate(const std::filesystem::path& path, int flags = 0);

// Takes a flock of the `kind` LOCK_SH or LOCK_EX, or returns false if another's is in the way.
// `path` is for errors.
absl::StatusOr<bool> TryLock(const Descriptor& file, int kind, const std::filesystem::path& path);

// Returns 0 or an errno.
int WriteAt(const Descriptor& file, int64_t offset, std::span<const std::byte> bytes);

// Replaces a small file in one step, or fails and leaves it as it was. The folder is not synced.
absl::Status ReplaceFile(const std::filesystem::path& path, std::string_view bytes);

// A file that should exist. Errors do not name it. They are DATA_LOSS if it is missing or too
// short, and otherwise UNAVAILABLE: a file that cannot be read now may well be intact.
class FileReader {
 public:
  static absl::StatusOr<FileReader> Open(const std::filesystem::path& path);

  int64_t size() const { return size_; }
  absl::Status ReadAt(int64_t offset, std::span<std::byte> bytes) const;

 private:
  FileReader(Descriptor file, int64_t size);

  Descriptor file_;
  int64_t size_;
};

// Fails as FileReader does.
absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path);

// The same status, with the file's name before its message.
absl::Status InFile(std::string_view file, const absl::Status& status);

}  // namespace rondo
