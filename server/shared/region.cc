#include "server/shared/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/base/descriptor.h"

namespace rondo {
namespace {

// By its descriptor and not by a mapping, where the client could raise SIGBUS by shrinking it.
class SystemRegion final : public Region {
 public:
  SystemRegion(Extent extent, const struct stat& status, Descriptor file)
      : Region(std::move(extent), absl::StrCat("system ", status.st_dev, " ", status.st_ino)),
        file_(std::make_shared<Descriptor>(std::move(file))) {}

  void ShareWith(const Region& twin) override {
    file_ = static_cast<const SystemRegion&>(twin).file_;
  }

  // Linux grants a write lease only on a file that nobody else has open or mapped. An open during
  // the lease signals its holder, by default with SIGIO, which is fatal. SIGURG is ignored.
  bool IsAbandoned() const override {
    const int file = file_->get();
    if (fcntl(file, F_SETSIG, SIGURG) != 0 || fcntl(file, F_SETLEASE, F_WRLCK) != 0) return false;
    fcntl(file, F_SETLEASE, F_UNLCK);
    return true;
  }

  std::byte* on_device() const override { return nullptr; }

  absl::Status Read(int64_t offset, std::span<std::byte> to) const override {
    return Whole(pread(file_->get(), to.data(), to.size(), extent().offset + offset), to.size());
  }

  absl::Status Write(int64_t offset, std::span<const std::byte> from) const override {
    return Whole(pwrite(file_->get(), from.data(), from.size(), extent().offset + offset),
                 from.size());
  }

 private:
  static absl::Status Whole(ssize_t moved, size_t wanted) {
    if (moved < 0) return absl::ErrnoToStatus(errno, "cannot reach the shared memory object");
    if (std::cmp_less(moved, wanted))
      return absl::OutOfRangeError("the shared memory object has shrunk");
    return absl::OkStatus();
  }

  std::shared_ptr<const Descriptor> file_;
};

class CudaRegion final : public Region {
 public:
  CudaRegion(Extent extent, std::string_view ipc_handle, DeviceMemory& memory,
             std::shared_ptr<std::byte> mapping)
      : Region(std::move(extent), absl::StrCat("cuda ", ipc_handle)),
        memory_(memory),
        mapping_(std::move(mapping)) {}

  std::byte* on_device() const override { return mapping_.get(); }

  absl::Status Read(int64_t offset, std::span<std::byte> to) const override {
    return memory_.Copy(to.data(), on_device() + offset, std::ssize(to));
  }

  absl::Status Write(int64_t offset, std::span<const std::byte> from) const override {
    return memory_.Copy(on_device() + offset, from.data(), std::ssize(from));
  }

 private:
  DeviceMemory& memory_;
  const std::shared_ptr<std::byte> mapping_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Region>> Region::OpenSystem(Extent extent) {
  if (extent.key.find('\0') != std::string::npos)
    return absl::InvalidArgumentError("the key has a NUL");
  // shm_open refuses a key that leads out of its folder, and follows no link.
  Descriptor file(shm_open(extent.key.c_str(), O_RDWR, 0));
  struct stat status = {};
  if (!file.valid() || fstat(file.get(), &status) != 0) {
    return absl::ErrnoToStatus(errno, "cannot open the shared memory object");
  }
  if (!S_ISREG(status.st_mode) || extent.offset > status.st_size ||
      extent.bytes > status.st_size - extent.offset) {
    return absl::InvalidArgumentError(
        absl::StrCat("the shared memory object has only ", status.st_size, " bytes"));
  }
  return std::make_shared<SystemRegion>(std::move(extent), status, std::move(file));
}

absl::StatusOr<std::shared_ptr<Region>> Region::OpenCuda(DeviceMemory& memory,
                                                         std::string_view ipc_handle,
                                                         Extent extent) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> mapping,
                        memory.Map(ipc_handle, extent.offset, extent.bytes));
  return std::make_shared<CudaRegion>(std::move(extent), ipc_handle, memory, std::move(mapping));
}

}  // namespace rondo
