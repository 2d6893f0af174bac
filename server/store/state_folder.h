// The files of --state-dir. docs/state.md describes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/backend/program.h"
#include "server/store/descriptor.h"
#include "server/store/session_file.h"

namespace rondo {

// Creates a folder and those above it, durably, for this user alone.
absl::Status CreateFolder(const std::filesystem::path& path);

// What a folder held when it was opened.
struct Inventory {
  struct Found {
    SavedSession session;
    // The session was here when the server last stopped. If not, a crash or a failed save has come
    // since this file was written, and the session may have been further on.
    bool current = false;
  };

  // Damaged, in a newer format, or with a draft for a model that now has none. It stays until its
  // session is written or removed.
  struct Unreadable {
    std::string file;                    // Equal to FileOf its session, even if that is unknown.
    std::optional<SessionName> session;  // If what is left of the header tells.
    absl::Status cause;
  };

  // Of a model that is not served under that name and fingerprint. Nothing ever touches it.
  struct Foreign {
    std::string file;
    std::string model;
  };

  std::vector<Found> sessions;  // Only their headers and sizes have been checked.
  std::vector<Unreadable> unreadable;
  std::vector<Foreign> foreign;
};

// Holds the folder's lock until it is destroyed or its process ends. All members but FileOf wait
// for the disk: see DiskQueue. Any threads may call them, but only one at a time for any one
// session.
class StateFolder {
 public:
  // Creates the folder if need be, locks it, sweeps away unfinished writes and lists the rest in
  // `inventory`. Fails with FAILED_PRECONDITION, and changes nothing, if the lock is taken.
  static absl::StatusOr<std::unique_ptr<StateFolder>> Open(const std::filesystem::path& path,
                                                           std::vector<StoredModel> models,
                                                           Inventory& inventory);

  static constexpr char kLockFile[] = "lock";
  static bool IsSessionFile(std::string_view file);

  // Checks the header and the size of a session's file in any folder. DATA_LOSS means that it is
  // missing or damaged.
  absl::StatusOr<SavedSession> Inspect(const std::filesystem::path& path) const;

  // The name of a session's file, whether or not it exists.
  std::string FileOf(const SessionName& name) const;

  // Replaces the session's file in one step, or fails and leaves it as it was. `state` has
  // StateBytes(program, session.draft_tokens).
  absl::Status Write(const SavedSession& session, const std::byte* state) const;

  // Fills `state`, which must be of the saved size. DATA_LOSS means that the file is missing or
  // damaged; after any other error a later read may succeed.
  absl::StatusOr<SavedSession> Read(const SessionName& name, std::span<std::byte> state) const;

  // Succeeds if there is no such file.
  absl::Status Remove(const SessionName& name) const;

  // Makes the writes and removals that have returned so far survive a loss of power.
  absl::Status Sync() const;

  // Declares that no session is further on than its file, for Found::current. Call it last, and
  // only if every session's latest state has been written.
  absl::Status MarkCleanStop() const;

 private:
  StateFolder(std::filesystem::path path, std::vector<StoredModel> models, Descriptor folder,
              Descriptor lock);

  absl::StatusOr<Inventory> Scan();
  void Classify(const std::filesystem::path& path, Inventory& inventory) const;
  absl::Status Unlink(const std::string& file) const;

  const std::filesystem::path path_;
  const std::vector<StoredModel> models_;
  const Descriptor folder_;
  const Descriptor lock_;

  // For each model, a random name for the runs of the server since its last unclean stop. Every
  // file carries the era that wrote it, and only a clean stop hands an era to the next run.
  std::vector<std::string> eras_;
};

}  // namespace rondo
