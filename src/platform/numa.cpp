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
constexpr size_t kPagesAtOnce = 65536;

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
  if (!has_default_policy()) return;
  const std::span pages = whole_pages(memory);
  madvise(pages.data(), pages.size(), MADV_NOHUGEPAGE);
}

void PageMover::add(std::span<const std::byte> mapped, int node) {
  if (!has_default_policy()) return;
  const std::span all = whole_pages(mapped);
  {
    const PreferredNode preferred(node);
    madvise(all.data(), all.size(), kPopulateRead);
  }
  std::vector<void*> pages;
  for (size_t offset = 0; offset < all.size(); offset += page_bytes()) pages.push_back(&all[offset]);
  std::vector<int> found(pages.size(), -1);
  syscall(SYS_move_pages, 0, pages.size(), pages.data(), nullptr, found.data(), 0);
  for (size_t i = 0; i < pages.size(); ++i) {
    if (found[i] < 0 || found[i] == node) continue;
    pages_.push_back(pages[i]);
    nodes_.push_back(node);
  }
  if (pages_.size() >= kPagesAtOnce) move_all();
}

void PageMover::move_all() {
  if (pages_.empty()) return;
  std::vector<int> outcomes(pages_.size());
  syscall(SYS_move_pages, 0, pages_.size(), pages_.data(), nodes_.data(), outcomes.data(), MPOL_MF_MOVE);
  pages_.clear();
  nodes_.clear();
}

}  // namespace farspan
