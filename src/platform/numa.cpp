#include "platform/numa.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>

namespace farspan {
namespace {

constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older C libraries do not name
constexpr size_t kMaxNodes = 1024;
constexpr size_t kPagesAtOnce = 256;

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

std::span<std::byte> whole_pages(std::span<const std::byte> memory) {
  const size_t before = reinterpret_cast<uintptr_t>(memory.data()) % page_bytes();
  return {const_cast<std::byte*>(memory.data()) - before, before + memory.size()};
}

bool has_default_policy() {
  int mode = MPOL_BIND;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0, nullptr, 0) == 0 && mode == MPOL_DEFAULT;
}

}  // namespace

PreferredNode::PreferredNode(int node) {
  std::array<uint64_t, kMaxNodes / 64> mask{};
  mask[node % kMaxNodes / 64] = uint64_t{1} << node % 64;
  is_set_ = has_default_policy() && syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.data(), kMaxNodes) == 0;
}

PreferredNode::~PreferredNode() {
  if (is_set_) syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

void use_small_pages(std::span<const std::byte> memory) {
  const std::span pages = whole_pages(memory);
  madvise(pages.data(), pages.size(), MADV_NOHUGEPAGE);
}

void move_to_node(std::span<const std::byte> mapped, int node) {
  if (!has_default_policy()) return;
  const std::span all = whole_pages(mapped);
  {
    const PreferredNode preferred(node);
    madvise(all.data(), all.size(), kPopulateRead);
  }
  std::array<void*, kPagesAtOnce> pages{};
  std::array<int, kPagesAtOnce> nodes{};
  std::array<int, kPagesAtOnce> outcomes{};
  nodes.fill(node);
  for (size_t offset = 0; offset < all.size();) {
    size_t count = 0;
    for (; count < kPagesAtOnce && offset < all.size(); offset += page_bytes()) pages[count++] = &all[offset];
    syscall(SYS_move_pages, 0, count, pages.data(), nodes.data(), outcomes.data(), MPOL_MF_MOVE);
  }
}

}  // namespace farspan
