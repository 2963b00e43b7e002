#include "platform/numa.h"

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <thread>

#include "platform/memory.h"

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

TEST(PageMover, NotesOnlyThePagesOfAnotherNode) {
  if (memory_policy() != MPOL_DEFAULT) GTEST_SKIP() << "needs the kernel's default memory policy";
  constexpr int kAbsentNode = 1000;
  const size_t page = sysconf(_SC_PAGESIZE);
  const PreferredNode preferred(0);
  const Reservation memory(static_cast<int64_t>(3 * page));
  std::fill_n(memory.data(), 3 * page, std::byte{1});
  syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
  void* first = memory.data();
  int node = -1;
  if (syscall(SYS_move_pages, 0, 1, &first, nullptr, &node, 0) != 0) GTEST_SKIP() << "needs move_pages";

  PageMover mover;
  mover.add({memory.data(), 3 * page}, node);
  EXPECT_EQ(mover.waiting(), 0);
  mover.add({memory.data() + page - 1, 2}, kAbsentNode);
  EXPECT_EQ(mover.waiting(), 2);
  mover.move_all();
  EXPECT_EQ(mover.waiting(), 0);
}

}  // namespace
}  // namespace farspan
