#include "server/fleet/volume.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <sstream>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/base/descriptor.h"
#include "server/base/random_id.h"
#include "server/store/file_io.h"
#include "server/store/model_names.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

// An id and an address are the targets of symbolic links, which are written whole or not at all.
constexpr char kIdLink[] = "fleet";
constexpr char kReplicas[] = "replicas";
constexpr char kFolders[] = "folders";
constexpr char kNamesLock[] = "models.lock";
constexpr char kReplies[] = "replies";
constexpr const char* kUnownedFolders[] = {"released", "orphaned", "lost"};

// False if there is no such file.
absl::StatusOr<bool> Move(const std::string& file, const fs::path& from, const fs::path& to) {
  if (std::rename((from / file).c_str(), (to / file).c_str()) == 0) return true;
  const int error = errno;
  if (error == ENOENT && access(to.c_str(), F_OK) == 0) return false;
  return Cannot("move", from / file, error);
}

// Whether a replica holds its folder's lock, or a peer that is removing the folder does. The test
// takes a shared lock, so that peers which test at the same time do not see each other.
absl::StatusOr<bool> IsLocked(const fs::path& lock_file) {
  const Descriptor lock(open(lock_file.c_str(), O_RDWR | O_CLOEXEC));
  if (!lock.valid()) {
    if (errno == ENOENT) return false;
    return Cannot("open", lock_file, errno);
  }
  ABSL_ASSIGN_OR_RETURN(const bool taken, TryLock(lock, LOCK_SH, lock_file));
  return !taken;
}

}  // namespace

Volume::Volume(fs::path root) : root_(std::move(root)), replica_(RandomId()) {}

bool Volume::IsAt(const fs::path& root) {
  std::error_code absent;
  return fs::is_symlink(root / kIdLink, absent);
}

absl::StatusOr<std::unique_ptr<Volume>> Volume::Open(const fs::path& root,
                                                     std::vector<StoredModel> models) {
  std::unique_ptr<Volume> volume(new Volume(fs::absolute(root)));
  for (const char* name : {kReplicas, kFolders, kReplies, kUnownedFolders[0], kUnownedFolders[1],
                           kUnownedFolders[2], StateFolder::kPagesFolder}) {
    ABSL_RETURN_IF_ERROR(CreateFolder(root / name));
  }
  const fs::path lock = root / StateFolder::kLockFile;
  std::unique_ptr<StateFolder> lone_server;
  Inventory inventory;
  if (access(lock.c_str(), F_OK) == 0) {
    // If an earlier replica died during this conversion, some pages belong to sessions that have
    // already moved.
    ABSL_ASSIGN_OR_RETURN(
        lone_server, StateFolder::Open(root, models, inventory, IsAt(root) ? volume->pages() : ""));
  }
  // Before any file moves, or a lone server could start here and sweep away that file's pages.
  ABSL_RETURN_IF_ERROR(volume->ReadOrCreateId());
  if (lone_server) {
    ABSL_RETURN_IF_ERROR(volume->ConvertLoneServer(*lone_server, inventory));
    ABSL_RETURN_IF_ERROR(Unlink(lock));
    ABSL_RETURN_IF_ERROR(SyncFolder(root));
  }
  volume->models_ = std::move(models);
  ABSL_RETURN_IF_ERROR(volume->ResolveNames());
  return volume;
}

absl::Status Volume::ResolveNames() {
  const fs::path path = root_ / kNamesLock;
  const Descriptor lock = OpenOrCreate(path);
  if (!lock.valid() || flock(lock.get(), LOCK_EX) != 0) return Cannot("lock", path, errno);

  // If the list is missing, the files give it only while the fleet is stopped. Replicas that run
  // without one store each model under its present name, and this one must do the same.
  std::vector<std::string> session_files;
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> replicas, Replicas());
  const auto is_running = [this](const std::string& replica) {
    return IsLocked(FolderOf(replica) / StateFolder::kLockFile).value_or(true);
  };
  if (std::ranges::none_of(replicas, is_running)) {
    for (const fs::path unowned : {kUnownedFolders[0], kUnownedFolders[1]}) {
      ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> files, ListFolder(root_ / unowned));
      for (const std::string& file : files) session_files.push_back(unowned / file);
    }
  }
  ABSL_ASSIGN_OR_RETURN(ModelNames names, ModelNames::Read(root_, session_files));
  names.Resolve(models_);
  ABSL_RETURN_IF_ERROR(names.Write());
  return SyncFolder(root_);
}

absl::Status Volume::ReadOrCreateId() {
  const fs::path link = root_ / kIdLink;
  if (symlink(RandomId().c_str(), link.c_str()) != 0 && errno != EEXIST) {
    return Cannot("create", link, errno);
  }
  std::error_code error;
  id_ = fs::read_symlink(link, error);
  if (error) return Cannot("read", link, error.value());
  return SyncFolder(root_);
}

absl::Status Volume::ConvertLoneServer(const StateFolder& folder,
                                       const Inventory& inventory) const {
  for (const FolderContents::Found& found : inventory.sessions) {
    if (!found.current) continue;
    ABSL_RETURN_IF_ERROR(
        Move(folder.FileOf(found.file.key), root_, PathOf(UnownedFolder::kReleased)).status());
  }
  int lost = 0;
  return MoveOrphans(root_, lost);
}

fs::path Volume::FolderOf(const std::string& replica) const { return root_ / kFolders / replica; }

fs::path Volume::PathOf(UnownedFolder unowned) const {
  return root_ / kUnownedFolders[static_cast<int>(unowned)];
}

absl::Status Volume::Register(const std::string& address) const {
  const fs::path link = root_ / kReplicas / replica_;
  if (symlink(address.c_str(), link.c_str()) != 0) return Cannot("create", link, errno);
  return SyncFolder(root_ / kReplicas);
}

absl::StatusOr<std::vector<std::string>> Volume::Replicas() const {
  return ListFolder(root_ / kReplicas);
}

absl::StatusOr<std::optional<std::string>> Volume::AddressOf(const std::string& replica) const {
  // The name may have come from Valkey, and is about to become a path.
  if (replica.empty() || !std::ranges::all_of(replica, absl::ascii_isxdigit)) {
    return absl::InternalError("a replica's id is not hexadecimal");
  }
  const fs::path link = root_ / kReplicas / replica;
  std::error_code error;
  std::string address = fs::read_symlink(link, error);
  if (!error) return address;
  if (error.value() == ENOENT) return std::nullopt;
  return Cannot("read", link, error.value());
}

// Safe to repeat, if the replica that does this dies part of the way through.
absl::StatusOr<bool> Volume::RemoveIfDead(const std::string& replica,
                                          absl::FunctionRef<bool(const std::string&)> answers,
                                          int& lost) {
  const std::lock_guard one_at_a_time(removal_mutex_);
  ABSL_ASSIGN_OR_RETURN(const std::optional<std::string> address, AddressOf(replica));
  if (!address) return true;

  const fs::path folder = FolderOf(replica);
  const fs::path lock_file = folder / StateFolder::kLockFile;
  ABSL_ASSIGN_OR_RETURN(const bool locked, IsLocked(lock_file));
  if (locked) return false;
  if (const Descriptor lock(open(lock_file.c_str(), O_RDWR | O_CLOEXEC)); lock.valid()) {
    if (answers(*address)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "replica ", replica, " answers, yet its lock is free: the state folder ", root_.native(),
          " must have flock across hosts, so on NFS neither nolock nor local_lock"));
    }
    ABSL_ASSIGN_OR_RETURN(const bool taken, TryLock(lock, LOCK_EX, lock_file));
    if (!taken) return false;
    ABSL_RETURN_IF_ERROR(MoveOrphans(folder, lost));
  } else if (errno != ENOENT) {
    return Cannot("open", lock_file, errno);
  }

  // The lock is closed by now, since NFS removes no open file. Another replica may be removing the
  // folder too.
  std::error_code error;
  fs::remove_all(folder, error);
  if (error && error.value() != ENOENT) return Cannot("remove", folder, error.value());
  ABSL_RETURN_IF_ERROR(Unlink(root_ / kReplicas / replica));
  return true;
}

absl::Status Volume::MoveOrphans(const fs::path& folder, int& lost) const {
  const absl::StatusOr<std::vector<std::string>> files = ListFolder(folder);
  if (!files.ok()) return absl::IsNotFound(files.status()) ? absl::OkStatus() : files.status();
  for (const std::string& file : *files) {
    if (StateFolder::IsRemovedFile(file)) {
      ABSL_RETURN_IF_ERROR(StateFolder::RemovePages(pages(), file));
    }
    if (!StateFolder::IsSessionFile(file)) continue;
    std::error_code unknown_size;
    const bool is_empty = fs::file_size(folder / file, unknown_size) == 0;
    if (is_empty) {
      ABSL_RETURN_IF_ERROR(StateFolder::RemovePages(pages(), file));  // Of a first save, cut short.
    }
    ABSL_RETURN_IF_ERROR(
        Move(file, folder, PathOf(is_empty ? UnownedFolder::kLost : UnownedFolder::kOrphaned))
            .status());
    if (is_empty) ++lost;
  }
  ABSL_RETURN_IF_ERROR(SyncFolder(PathOf(UnownedFolder::kLost)));
  return SyncFolder(PathOf(UnownedFolder::kOrphaned));
}

absl::StatusOr<std::optional<UnownedFolder>> Volume::Take(const std::string& file) const {
  for (const UnownedFolder unowned :
       {UnownedFolder::kReleased, UnownedFolder::kOrphaned, UnownedFolder::kLost}) {
    ABSL_ASSIGN_OR_RETURN(const bool found, Move(file, PathOf(unowned), folder()));
    if (found) return unowned;
  }
  const fs::path path = folder() / file;
  if (!OpenOrCreate(path).valid()) return Cannot("create", path, errno);
  return std::nullopt;
}

absl::Status Volume::Sync(UnownedFolder taken_from) const {
  ABSL_RETURN_IF_ERROR(SyncFolder(folder()));
  return SyncFolder(PathOf(taken_from));
}

absl::Status Volume::Put(const std::string& file, std::optional<UnownedFolder> unowned) const {
  // Nobody owns a file in lost/, so nobody could safely remove its pages later.
  if (unowned == UnownedFolder::kLost && access((folder() / file).c_str(), F_OK) == 0) {
    ABSL_RETURN_IF_ERROR(StateFolder::RemovePages(pages(), file));
  }
  return unowned ? Move(file, folder(), PathOf(*unowned)).status() : Unlink(folder() / file);
}

void Volume::PutReplies(const std::string& file, const std::string& bytes) const {
  std::ofstream(root_ / kReplies / file, std::ios::binary) << bytes;
}

std::string Volume::TakeReplies(const std::string& file) const {
  const fs::path path = root_ / kReplies / file;
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  Unlink(path).IgnoreError();
  return std::move(bytes).str();
}

absl::StatusOr<std::vector<fs::path>> Volume::Sample(UnownedFolder unowned, absl::Duration age,
                                                     size_t limit) const {
  constexpr size_t kMaxListed = 4096;
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> files, ListFolder(PathOf(unowned), kMaxListed));
  std::ranges::shuffle(files, absl::BitGen());
  files.resize(std::min(files.size(), limit));
  std::vector<fs::path> paths;
  for (const std::string& file : files) {
    fs::path path = PathOf(unowned) / file;
    struct stat info{};
    // A rename sets the time of the last change of status.
    if (stat(path.c_str(), &info) == 0 &&
        absl::Now() - absl::TimeFromTimespec(info.st_ctim) >= age) {
      paths.push_back(std::move(path));
    }
  }
  return paths;
}

}  // namespace rondo
