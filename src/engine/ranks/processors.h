#pragma once

#include <filesystem>
#include <vector>

#include "core/share.h"
#include "parallel/team.h"

namespace farspan {

struct Binding {
  std::vector<int> processors;  // that it may run on: those of whole NUMA nodes
  int threads = 1;
};

// For one of several ranks that may all use `allowed`. `root` is the folder that holds sys/.
Binding binding_of(const Share& share, std::vector<int> allowed, const std::filesystem::path& root = "/");

// Every rank calls it, before it starts threads or takes memory, which then comes from its own nodes. A
// launcher's binding is narrowed, never widened. Returns how many threads are this rank's.
int take_processors(Team& team);

}  // namespace farspan
