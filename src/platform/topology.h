#pragma once

// The machine's cores, and where threads run on them.

#include <span>
#include <vector>

#include "core/sharding.h"

namespace farspan {

struct Core {
  std::vector<int> processors;  // its hardware threads, as the kernel numbers them
  int node = 0;                 // its NUMA node, likewise
  double speed = 1;             // as a fraction of the fastest core's
};

// Asks hwloc, which HWLOC_SYNTHETIC or HWLOC_XMLFILE can give another machine. Without hwloc it returns no
// cores.
std::vector<Core> read_cores();
// Returns the cores in the calling thread's affinity mask, with those of their processors that it holds.
std::vector<Core> allowed_cores();
// Returns the part of `cores` that holds `processors`. A processor that they lack counts as a core.
std::vector<Core> cores_among(std::span<const Core> cores, std::span<const int> processors);

struct WorkerPlace {
  int node = 0;
  double speed = 1;
  std::vector<int> processors{};  // It is bound to these, if there are any.
};

// Gives the fastest cores to `threads` workers, evenly over the nodes, and lists them by node. A worker is
// bound no closer than to the cores of its node and speed, since other programs need cores too.
std::vector<WorkerPlace> place_workers(std::span<const Core> cores, int threads);

struct Binding {
  std::vector<int> processors;  // The rank may run on these, which make up whole NUMA nodes.
  int threads = 1;
};

// Chooses the NUMA binding of one of several ranks that may all use `cores`.
Binding binding_of(const Sharding& sharding, std::vector<Core> cores);

// Sets the affinity of the calling thread, and so of those that it starts later. With no processors it does
// nothing. A refusal is ignored, since it only costs speed.
void bind_to(std::span<const int> processors);

}  // namespace farspan
