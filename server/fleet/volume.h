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

// Where a file lies while no replica has it.
enum class Shelf {
  kReleased,  // It is up to date.
  kOrphaned,  // Its replica died, and the session may have been further on.
  kLost,      // It is empty or damaged.
};

// Every session has one file, which is empty until its first save. The file only ever moves by a
// rename, so whatever crashes, it is in exactly one place: a replica's folder or a shelf. Its
// sealed pages never move. They lie in pages(), and belong to whoever has the file.
//
// This is one replica's view. Thread-safe, for different files; nearly all members wait for the
// disk.
class Volume {
 public:
  // Whether a fleet has used this folder.
  static bool IsAt(const std::filesystem::path& root);

  // Shelves the sessions of a lone server, if one has used the folder before.
  static absl::StatusOr<std::unique_ptr<Volume>> Open(const std::filesystem::path& root,
                                                      std::vector<StoredModel> models);

  const std::string& id() const { return id_; }            // The same for all replicas.
  const std::string& replica() const { return replica_; }  // New for each process.
  std::filesystem::path folder() const { return FolderOf(replica_); }
  std::filesystem::path pages() const { return root_ / StateFolder::kPagesFolder; }

  // Requires that a StateFolder has the folder's lock, and keeps it while any session can change.
  absl::Status Register(const std::string& address) const;
  absl::StatusOr<std::vector<std::string>> Replicas() const;
  // Nothing if the replica has been buried. It then has no file, and never will again.
  absl::StatusOr<std::optional<std::string>> AddressOf(const std::string& replica) const;

  // If a replica's lock is free, shelves its files and removes its folder. Returns whether it is
  // gone, and adds to `lost` the sessions that had never been saved. If it `answers` at its address
  // all the same, the volume's locks cannot be trusted, and the error is FAILED_PRECONDITION.
  absl::StatusOr<bool> BuryIfDead(const std::string& replica,
                                  absl::FunctionRef<bool(const std::string&)> answers, int& lost);

  // Only a file's owner in the directory may call these four. Take moves the file into the folder
  // and says where from, or if there is none, creates it. Call Sync before the session changes.
  absl::StatusOr<std::optional<Shelf>> Take(const std::string& file) const;
  absl::Status Sync(Shelf taken_from) const;
  // To no shelf means to remove it. Succeeds if it has already left the folder.
  absl::Status Put(const std::string& file, std::optional<Shelf> shelf) const;

  // The replies that go with a released file. Losing them costs a retry its result, and no more, so
  // these two do not fail.
  void PutReplies(const std::string& file, const std::string& bytes) const;
  std::string TakeReplies(const std::string& file) const;

  // Up to `limit` of the files that have lain on a shelf for `age`, at random.
  absl::StatusOr<std::vector<std::filesystem::path>> Sample(Shelf shelf, absl::Duration age,
                                                            size_t limit) const;

 private:
  explicit Volume(std::filesystem::path root);

  std::filesystem::path FolderOf(const std::string& replica) const;
  std::filesystem::path PathOf(Shelf shelf) const;
  absl::Status ReadOrCreateId();
  absl::Status ShelveLoneServer(const StateFolder& folder, const Inventory& inventory) const;
  absl::Status ShelveOrphans(const std::filesystem::path& folder, int& lost) const;

  const std::filesystem::path root_;
  const std::string replica_;
  std::string id_;
  std::mutex burial_;  // Or one thread would take another's hold on the lock for a sign of life.
};

}  // namespace rondo
