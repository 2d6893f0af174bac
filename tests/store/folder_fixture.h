#pragma once

#include <sys/resource.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "server/store/state_folder.h"
#include "tests/e2e/harness/temporary_folder.h"

namespace rondo::test {

using Bytes = std::vector<std::byte>;

inline SessionFile MakeSession(std::string id, uint64_t position = 1, int draft_tokens = 0) {
  return {.key = {.model = 0, .id = std::move(id), .owner = "owner"},
          .position = Position{position},
          .draft_tokens = draft_tokens,
          .record = {.opening_request = std::string("\0\xff\"\n", 4),
                     .first_epoch = Epoch{1},
                     .epoch = Epoch{1}}};
}

// Runs `action` with one of the process's limits lowered.
inline absl::Status WithResourceLimit(int resource, rlim_t limit,
                                      const std::function<absl::Status()>& action) {
  rlimit before{};
  EXPECT_EQ(getrlimit(resource, &before), 0);
  const rlimit lowered{limit, before.rlim_max};
  EXPECT_EQ(setrlimit(resource, &lowered), 0);
  absl::Status status = action();
  EXPECT_EQ(setrlimit(resource, &before), 0);
  return status;
}

class FolderFixture : public testing::Test {
 protected:
  // Closes any open folder first. Unless the test has called MarkCleanStop, that is like a crash.
  absl::Status TryOpen(std::vector<StoredModel> models, const std::filesystem::path& pages = {}) {
    folder_.reset();
    auto opened = StateFolder::Open(path_, std::move(models), inventory_, pages);
    if (!opened.ok()) return opened.status();
    folder_ = *std::move(opened);
    return absl::OkStatus();
  }

  absl::Status Remove(const SessionFile& session) const {
    return folder_->Run({.kind = DiskJob::Kind::kRemove, .file = {.key = session.key}});
  }

  int64_t CountFiles() const {
    return std::distance(std::filesystem::recursive_directory_iterator(root_.path()), {});
  }

  const TemporaryFolder root_;
  const std::filesystem::path path_ = root_ / "not/yet/there/";
  Inventory inventory_;
  std::unique_ptr<StateFolder> folder_;
};

}  // namespace rondo::test
