// The files of --state-dir. docs/formats.md describes them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/base/descriptor.h"
#include "server/core/disk_job.h"
#include "server/store/page_file.h"
#include "server/store/session_file.h"
#include "server/store/snapshot_file.h"

namespace rondo {

// What a folder held when it was opened.
struct Inventory {
  // A file that is corrupt, or that has a draft although its model now has drafts turned off. It
  // stays until its session is closed.
  struct Damaged {
    std::string file;  // Equal to FileOf its session, even if that is unknown.
    absl::Status cause;
  };

  // A session file of a model that this server does not serve. It is never changed or removed.
  struct Foreign {
    std::string file;
    std::string model;
  };

  std::vector<FolderContents::Found> sessions;  // Only their headers and sizes have been checked.
  std::vector<Damaged> damaged;
  std::vector<Foreign> foreign;
};

// Holds the folder's lock until it is destroyed or its process ends. Most members wait
// for the disk: see DiskQueue. Any threads may call them, but only one at a time for any one
// session.
class StateFolder {
 public:
  static constexpr char kLockFile[] = "lock";
  static constexpr char kPagesFolder[] = "pages";

  // Creates the folder if need be, locks it, sweeps away what unfinished jobs left and lists the
  // rest in `inventory`. It fails, and changes no session's files, if the lock is taken, if the
  // folder cannot be written, or if a file cannot be read or is of a newer format.
  //
  // The replicas of a fleet keep all page files in one folder, `shared_pages`, so that a session
  // moves between them by the rename of a single file.
  static absl::StatusOr<std::unique_ptr<StateFolder>> Open(
      const std::filesystem::path& path, std::vector<StoredModel> models, Inventory& inventory,
      const std::filesystem::path& shared_pages = {});

  static bool IsSessionFile(std::string_view file);
  // What a session's file is called from the commit of its removal until its pages are gone.
  static bool IsRemovedFile(std::string_view file);
  // Deletes a session's page files. `file` is the name of its session file or of its removed file.
  // Only the server that owns the session may call it.
  static absl::Status RemovePages(const std::filesystem::path& pages, std::string_view file);

  const std::filesystem::path& path() const { return path_; }
  // The models, under their stored names: see ModelNames.
  const std::vector<StoredModel>& models() const { return models_; }

  // The name of a session's file, whether or not it exists.
  std::string FileOf(const SessionKey& key) const;

  // Checks the header and the size of a session's file in any folder. DATA_LOSS means that it is
  // missing or damaged.
  absl::StatusOr<FolderContents::Found> Inspect(const std::filesystem::path& path) const;

  // As DiskJob says, except that a change to the session's own file is durable only after Sync. A
  // write that fails with NOT_FOUND can succeed if it starts again from page 0.
  absl::Status Run(const DiskJob& job) const;

  // Makes the writes and removals that have returned so far survive a loss of power.
  absl::Status Sync() const;

  // Records that every file is up to date, which the next start reports as Found::current. Call it
  // last, and only if every session's latest state has been written.
  absl::Status MarkCleanStop() const;

 private:
  StateFolder(std::filesystem::path path, const std::filesystem::path& shared_pages,
              std::vector<StoredModel> models, Descriptor folder, Descriptor lock);

  absl::StatusOr<Inventory> Scan();
  absl::Status ResolveNames(std::span<const std::string> files);
  absl::Status Classify(const std::filesystem::path& path, Inventory& inventory) const;
  absl::Status Sweep(std::span<const std::string> files) const;

  absl::Status Write(const DiskJob& job) const;
  absl::Status Commit(const DiskJob& job, const PageFile& pages) const;
  absl::Status Read(const DiskJob& job) const;
  absl::Status Remove(const SessionKey& key) const;

  PageFile PagesOf(const SessionFile& file, DType dtype) const;
  absl::StatusOr<SessionHeader> CheckHeader(const SnapshotFile& snapshot, int model) const;
  absl::Status CheckStillOwner() const;

  const std::filesystem::path path_;
  const std::filesystem::path pages_path_;
  const bool shares_pages_;
  std::vector<StoredModel> models_;
  std::vector<PageLayout> page_layouts_;  // By model.
  const Descriptor folder_;
  const Descriptor lock_;

  // For each model, its era: a random id that changes after each crash. Every file records the era
  // that wrote it, and only a clean stop passes an era on to the next run. So a file of another era
  // may be out of date.
  std::vector<std::string> eras_;
};

}  // namespace rondo
