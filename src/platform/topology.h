#pragma once

#include <filesystem>
#include <vector>

#include "core/sharding.h"

namespace farspan {

struct Binding {
  std::vector<int> processors;  // The rank may run on these, which make up whole NUMA nodes.
  int threads = 1;
};

// Chooses the NUMA binding of one of several ranks that may all use `allowed`. `root` is the folder that
// holds sys/.
Binding binding_of(const Sharding& sharding, std::vector<int> allowed,
                   const std::filesystem::path& root = "/");

// Sets the affinity of the calling thread, and so of those that it starts later. A refusal is ignored, since
// it only costs speed.
void bind_to(const Binding& binding);

}  // namespace farspan
