#pragma once

// Puts memory on NUMA nodes. Nothing here fails, since a page on another node is only slower.

#include <cstddef>
#include <span>

namespace farspan {

// While it lives, the pages that this thread touches first come from one node. A policy that the user has
// set, as numactl does, stays in force.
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

// Reads the pages of a mapped file, and moves those that the file cache holds on another node. They stay
// there for the next process.
void move_to_node(std::span<const std::byte> mapped, int node);

}  // namespace farspan
