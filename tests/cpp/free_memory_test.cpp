// The limits on memory, read from made-up /proc and /sys folders.
#include "engine/free_memory.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "engine/copy_budget.h"

namespace castwise::engine {
namespace {

class FreeMemory : public testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  std::filesystem::path root_ =
      std::filesystem::path(testing::TempDir()) / ("castwise" + std::to_string(getpid()));
};

TEST_F(FreeMemory, IsTheLeastThatAnyGroupAboveTheProcessLeaves) {
  write("proc/self/cgroup", "0::/jobs/mine\n");
  write("sys/fs/cgroup/jobs/mine/memory.max", "max\n");
  EXPECT_EQ(free_host_memory(root_), 1024000);
  write("sys/fs/cgroup/jobs/memory.max", "9000\n");
  write("sys/fs/cgroup/jobs/memory.stat", "anon 2000\nfile 5000\nshmem 500\n");
  EXPECT_EQ(free_host_memory(root_), 6500);
  write("sys/fs/cgroup/jobs/mine/memory.high", "4000\n");
  write("sys/fs/cgroup/jobs/mine/memory.stat", "anon 1000\n");
  EXPECT_EQ(free_host_memory(root_), 3000);
  write("sys/fs/cgroup/jobs/mine/memory.high", "900\n");
  EXPECT_EQ(free_host_memory(root_), 0);
}

TEST_F(FreeMemory, ReadsTheFirstVersionOfControlGroups) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/mine\n0::/\n");
  write("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");  // As inside a container.
  write("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 3000\n");
  EXPECT_EQ(free_host_memory(root_), 5000);
  write("sys/fs/cgroup/memory/docker/mine/memory.limit_in_bytes", "700\n");
  EXPECT_EQ(free_host_memory(root_), 700);
}

TEST_F(FreeMemory, ObeysUlimit) {
  constexpr int64_t kKilobytes = int64_t{1} << 45;  // More than even a sanitizer maps.
  for (const auto& [resource, label] :
       {std::pair(RLIMIT_AS, "VmSize: "), {RLIMIT_DATA, "VmData: "}}) {
    write("proc/self/status", label + std::to_string(kKilobytes - 10) + " kB\n");
    rlimit before{};
    getrlimit(resource, &before);
    const rlimit lower{kKilobytes * 1024, before.rlim_max};
    if (setrlimit(resource, &lower) != 0) GTEST_SKIP() << "the hard limit is lower";
    EXPECT_EQ(free_host_memory(root_), 10 * 1024);
    setrlimit(resource, &before);
  }
}

TEST(CopyBudget, IsRefunded) {
  const int64_t bytes = free_memory(c10::kCPU) / 4;
  copy_budget::Reservation first = copy_budget::reserve(c10::kCPU, bytes);
  ASSERT_NE(first, nullptr);
  EXPECT_EQ(copy_budget::reserve(c10::kCPU, bytes), nullptr);
  first.reset();
  EXPECT_NE(copy_budget::reserve(c10::kCPU, bytes), nullptr);
  copy_budget::close(c10::kCPU);
  EXPECT_EQ(copy_budget::reserve(c10::kCPU, 1), nullptr);
  copy_budget::renew();
  EXPECT_NE(copy_budget::reserve(c10::kCPU, bytes), nullptr);
}

}  // namespace
}  // namespace castwise::engine
