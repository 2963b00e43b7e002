#include "platform/numa.h"

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <thread>

namespace farspan {
namespace {

// Returns -1 where the kernel or a sandbox has no memory policies.
int memory_policy() {
  int mode = 0;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0, nullptr, 0) == 0 ? mode : -1;
}

TEST(PreferredNode, HoldsWhileItLivesAndSparesTheUsersPolicy) {
  if (memory_policy() != MPOL_DEFAULT) GTEST_SKIP() << "needs the kernel's default memory policy";
  {
    const PreferredNode preferred(0);
    EXPECT_EQ(memory_policy(), MPOL_PREFERRED);
  }
  EXPECT_EQ(memory_policy(), MPOL_DEFAULT);

  std::thread([] {
    const uint64_t first_node = 1;
    ASSERT_EQ(syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, &first_node, 64), 0);
    {
      const PreferredNode preferred(0);
      EXPECT_EQ(memory_policy(), MPOL_INTERLEAVE);
    }
    EXPECT_EQ(memory_policy(), MPOL_INTERLEAVE);
  }).join();
}

}  // namespace
}  // namespace farspan
