#pragma once

#include <filesystem>
#include <vector>

#include "core/sharding.h"
#include "parallel/process_group.h"

namespace farspan {

struct Binding {
  std::vector<int> processors;  // that it may run on: those of whole NUMA nodes
  int threads = 1;
};

// For one of several ranks that may all use `allowed`. `root` is the folder that holds sys/.
Binding binding_of(const Sharding& share, std::vector<int> allowed, const std::filesystem::path& root = "/");

// Every rank calls it, before it starts threads or takes memory, which then comes from its own nodes. A
// launcher's binding is narrowed, never widened. Returns how many threads are this rank's.
int take_processors(ProcessGroup& process_group);

}  // namespace farspan
