// The --state-dir that a fleet's replicas share. docs/fleet.md has its layout.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/store/state_folder.h"

namespace rondo {

// The folders that hold session files while no replica owns them.
enum class UnownedFolder {
  kReleased,  // The file is up to date.
  kOrphaned,  // The file's replica died, so the file may be behind the session.
  kLost,      // The file is empty or damaged.
};

// Every session has one file, which is empty until its first save. The file moves only by a rename,
// so whatever crashes, it is in exactly one place: a replica's folder or an UnownedFolder. Its
// sealed pages never move. They lie in pages(), and belong to whoever has the file.
//
// This is one replica's view. Thread-safe, for different files; nearly all members wait for the
// disk.
class Volume {
 public:
  // Whether a fleet has used this folder.
  static bool IsAt(const std::filesystem::path& root);

  // If a lone server has used the folder before, its sessions become the fleet's.
  static absl::StatusOr<std::unique_ptr<Volume>> Open(const std::filesystem::path& root,
                                                      std::vector<StoredModel> models);

  // The models, under the stored names on which all replicas agree: see ModelNames.
  const std::vector<StoredModel>& models() const { return models_; }
  const std::string& id() const { return id_; }            // The same for all replicas.
  const std::string& replica() const { return replica_; }  // New for each process.
  std::filesystem::path folder() const { return FolderOf(replica_); }
  std::filesystem::path pages() const { return root_ / StateFolder::kPagesFolder; }

  // Requires that a StateFolder has the folder's lock, and keeps it while any session can change.
  absl::Status Register(const std::string& address) const;
  absl::StatusOr<std::vector<std::string>> Replicas() const;
  // Nothing if the replica has been removed as dead. It then has no files, and never will again.
  absl::StatusOr<std::optional<std::string>> AddressOf(const std::string& replica) const;

  // If a replica's lock is free, moves its files to orphaned/ or lost/ and removes its folder.
  // Returns whether it is gone, and adds to `lost` the sessions that had never been saved. If it
  // still `answers` at its address, the volume's locks cannot be trusted, and the error is
  // FAILED_PRECONDITION.
  absl::StatusOr<bool> RemoveIfDead(const std::string& replica,
                                    absl::FunctionRef<bool(const std::string&)> answers, int& lost);

  // Only the replica that owns a file in the directory may take or put it, or its replies. Take
  // moves the file into this replica's folder and returns where it was, or creates it if there is
  // none. Call Sync before the session changes.
  absl::StatusOr<std::optional<UnownedFolder>> Take(const std::string& file) const;
  absl::Status Sync(UnownedFolder taken_from) const;
  // Without a destination, it removes the file. Succeeds if the file has already left the folder.
  absl::Status Put(const std::string& file, std::optional<UnownedFolder> unowned) const;

  // The replies that go with a released file. Losing them costs a retry its result, and no more, so
  // these two do not fail.
  void PutReplies(const std::string& file, const std::string& bytes) const;
  std::string TakeReplies(const std::string& file) const;

  // Up to `limit` of the files that have been in the folder for `age`, at random.
  absl::StatusOr<std::vector<std::filesystem::path>> Sample(UnownedFolder unowned,
                                                            absl::Duration age, size_t limit) const;

 private:
  explicit Volume(std::filesystem::path root);

  std::filesystem::path FolderOf(const std::string& replica) const;
  std::filesystem::path PathOf(UnownedFolder unowned) const;
  absl::Status ReadOrCreateId();
  absl::Status ResolveNames();
  absl::Status ConvertLoneServer(const StateFolder& folder, const Inventory& inventory) const;
  absl::Status MoveOrphans(const std::filesystem::path& folder, int& lost) const;

  const std::filesystem::path root_;
  const std::string replica_;
  std::string id_;
  std::vector<StoredModel> models_;
  // Without it, one thread's flock would make a dead replica look alive to another thread.
  std::mutex removal_mutex_;
};

}  // namespace rondo
