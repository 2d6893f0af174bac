#include "server/config/weight_budget.h"

#include <filesystem>
#include <fstream>
#include <string>

#include "gtest/gtest.h"
#include "tests/e2e/harness/temporary_folder.h"

namespace rondo::test {
namespace {

TEST(WeightBudgetTest, TheTightestCgroupBoundsTheHostsFreeMemory) {
  const TemporaryFolder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text;
  };
  write("proc/meminfo", "MemTotal: 900 kB\nMemFree: 1 kB\nMemAvailable:   800 kB\n");
  write("proc/self/cgroup", "1:name=systemd:/other\n0::/pod/server\n");
  write("sys/fs/cgroup/pod/server/memory.max", "max\n");
  EXPECT_EQ(FreeHostBytes(root.path()), 800 * 1024);

  write("sys/fs/cgroup/pod/memory.max", "500000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon_thp 7\nanon 100000\nfile 300000\n");
  EXPECT_EQ(FreeHostBytes(root.path()), 400'000);

  // In a container, its own cgroup is the root.
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/memory.max", "300000\n");
  EXPECT_EQ(FreeHostBytes(root.path()), 300'000);

  write("proc/self/cgroup", "4:memory:/old\n");
  write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "200000\n");
  write("sys/fs/cgroup/memory/old/memory.stat", "rss 1\ntotal_rss 50000\n");
  EXPECT_EQ(FreeHostBytes(root.path()), 150'000);
}

TEST(WeightBudgetTest, ModelsMustFitTogether) {
  WeightBudget budget(
      "cuda:0", [] { return int64_t{5} << 20; }, [](const Network&) { return int64_t{2} << 20; });
  EXPECT_EQ(budget.Reserve({}), absl::OkStatus());
  EXPECT_EQ(budget.Reserve({}), absl::OkStatus());
  EXPECT_EQ(budget.Reserve({}).message(),
            "its weights need 2 MiB, and those of the models before it 4 MiB, but cuda:0 has 5 MiB "
            "free");
}

}  // namespace
}  // namespace rondo::test
