#include "platform/host_limits.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

#include "support/tiny_checkpoint.h"

namespace farspan {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

// The files of a machine with 64 GiB to spare, whose process is in the group /pod/job.
class Cgroups : public testing::Test {
 protected:
  Cgroups() {
    root.write("proc/meminfo", "MemTotal: 99999999 kB\nMemFree: 5 kB\nMemAvailable: 67108864 kB\n");
  }

  void mount_version_2() {
    root.write("proc/self/cgroup", "0::/pod/job\n");
    root.write("proc/self/mountinfo",
               "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
               "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");
  }
  // As in a container: the mounts show nothing above the process's own group.
  void mount_version_1() {
    root.write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/pod/job\n3:memory:/pod/job\n0::/\n");
    root.write("proc/self/mountinfo",
               "31 22 0:27 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
               "32 22 0:28 /pod/job /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
               "33 22 0:29 /pod/job /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  }
  void set(const std::string& file, const std::string& value) {
    root.write("sys/fs/cgroup/" + file, value + "\n");
  }
  int threads() const { return usable_threads(root.path(), 64); }
  int64_t mebibytes() const { return available_memory(root.path()) / kMiB; }

  ScratchFolder root;
};

TEST_F(Cgroups, WithoutAnyTheWholeMachineIsUsed) {
  EXPECT_EQ(threads(), 64);
  EXPECT_EQ(mebibytes(), 65536);
}

TEST_F(Cgroups, Version2LimitsThreadsAtEveryLevel) {
  mount_version_2();
  set("pod/job/cpu.max", "max 100000");
  set("other/cpu.max", "100000 100000");
  EXPECT_EQ(threads(), 64);
  set("pod/cpu.max", "450000 100000");
  EXPECT_EQ(threads(), 4);
  set("pod/job/cpu.max", "200000 100000");
  EXPECT_EQ(threads(), 2);
  EXPECT_EQ(usable_threads(root.path(), 1), 1);
  set("cpu.max", "20000 100000");
  EXPECT_EQ(threads(), 1);
}

TEST_F(Cgroups, Version2LimitsMemoryButForTheFileCache) {
  mount_version_2();
  set("pod/job/memory.max", "max");
  EXPECT_EQ(mebibytes(), 65536);
  set("pod/memory.max", "1073741824");
  set("pod/memory.current", "524288000");
  set("pod/memory.stat", "anon 104857600\ninactive_file 314572800\nactive_file 104857600");
  EXPECT_EQ(mebibytes(), 924);
  set("pod/job/memory.high", "536870912");
  EXPECT_EQ(mebibytes(), 512);
  set("pod/job/memory.current", "600000000");
  EXPECT_EQ(mebibytes(), 0);
}

TEST_F(Cgroups, Version1LimitsBoth) {
  mount_version_1();
  set("cpu,cpuacct/cpu.cfs_period_us", "100000");
  set("cpu,cpuacct/cpu.cfs_quota_us", "-1");
  set("memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(threads(), 64);
  EXPECT_EQ(mebibytes(), 65536);
  set("cpu,cpuacct/cpu.cfs_quota_us", "200000");
  set("memory/memory.limit_in_bytes", "1073741824");
  set("memory/memory.usage_in_bytes", "524288000");
  set("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 419430400");
  EXPECT_EQ(threads(), 2);
  EXPECT_EQ(mebibytes(), 924);
}

TEST(HostLimits, AnAffinityOfOneCoreGivesOneThread) {
  std::thread([] {
    cpu_set_t mask{};
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ(usable_threads(), 1);
  }).join();
}

}  // namespace
}  // namespace farspan
