#include "server/config/weight_budget.h"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "kernels/round_up.h"
#include "server/base/limits.h"

namespace rondo {
namespace {

// The number after a word in one of the kernel's files, or with no word, at its start.
std::optional<int64_t> NumberIn(const std::filesystem::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// The page cache gives way, so only a cgroup's anonymous memory counts against its limit.
struct CgroupVersion {
  std::string_view marker;  // Before the path, in a line of /proc/self/cgroup.
  const char* mount;
  const char* limit_file;
  const char* anonymous_key;
};

constexpr CgroupVersion kCgroupVersions[] = {
    {"::/", "cgroup", "memory.max", "anon"},
    {":memory:/", "cgroup/memory", "memory.limit_in_bytes", "total_rss"}};

}  // namespace

int64_t FreeHostBytes(const std::filesystem::path& root) {
  constexpr int64_t kUnit = 1024;  // Of /proc.
  const std::optional<int64_t> available = NumberIn(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = available ? *available * kUnit : std::numeric_limits<int64_t>::max();

  std::ifstream cgroups(root / "proc/self/cgroup");
  for (std::string line; std::getline(cgroups, line);) {
    for (const auto& [marker, mount, limit_file, anonymous_key] : kCgroupVersions) {
      const size_t at = line.find(marker);
      if (at == std::string::npos) continue;
      std::filesystem::path folder = root / "sys/fs";
      for (const auto& part : std::filesystem::path(mount) / line.substr(at + marker.size())) {
        folder /= part;
        const std::optional<int64_t> limit = NumberIn(folder / limit_file);
        const int64_t used = NumberIn(folder / "memory.stat", anonymous_key).value_or(0);
        if (limit) bytes = std::min(bytes, *limit - used);
      }
    }
  }

  if (rlimit limit = {}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    const int64_t mapped = NumberIn(root / "proc/self/status", "VmSize:").value_or(0) * kUnit;
    bytes = std::min(bytes, static_cast<int64_t>(limit.rlim_cur) - mapped);
  }
  return std::max<int64_t>(bytes, 0);
}

absl::Status WeightBudget::Reserve(const Network& network) {
  const int64_t needed = bytes_of_(network);
  const int64_t free = free_bytes_();
  if (reserved_ + needed <= free) {
    reserved_ += needed;
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrCat(
      "its weights need ", CeilDiv(needed, kMiB), " MiB",
      reserved_ > 0
          ? absl::StrCat(", and those of the models before it ", CeilDiv(reserved_, kMiB), " MiB")
          : "",
      ", but ", device_, " has ", free / kMiB, " MiB free"));
}

}  // namespace rondo
