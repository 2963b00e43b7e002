#pragma once

// Puts memory on NUMA nodes. Nothing here fails, since a page on another node is only slower. Under a policy
// that the user has set, as numactl does, nothing here has any effect.

#include <cstddef>
#include <span>
#include <vector>

namespace farspan {

// While it lives, the pages that this thread touches first come from one node.
class PreferredNode {
 public:
  explicit PreferredNode(int node);
  ~PreferredNode();
  PreferredNode(const PreferredNode&) = delete;
  PreferredNode& operator=(const PreferredNode&) = delete;

 private:
  bool is_set_ = false;
};

// A huge page lies on one node, so memory that is shared out in smaller pieces does without them.
void use_small_pages(std::span<const std::byte> memory);

// Moves the pages of mapped files that the file cache holds on the wrong node. They stay there for the next
// process. Each move stops all processors for a moment, so pages are collected first.
class PageMover {
 public:
  // Reads the pages, and notes those that lie on another node.
  void add(std::span<const std::byte> mapped, int node);
  void move_all();
  size_t waiting() const { return pages_.size(); }

 private:
  std::vector<void*> pages_;
  std::vector<int> nodes_;  // where each should go
};

}  // namespace farspan
