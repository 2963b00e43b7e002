#include "platform/topology.h"

#include <sched.h>

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <system_error>

#include "core/error.h"

namespace farspan {
namespace {

// Returns a name such as "node1", or an empty one on a kernel without NUMA.
std::string node_of(int processor, const std::filesystem::path& root) {
  std::error_code none;
  for (const auto& entry :
       std::filesystem::directory_iterator(root / text("sys/devices/system/cpu/cpu{}", processor), none)) {
    if (std::string name = entry.path().filename(); name.starts_with("node")) return name;
  }
  return {};
}

}  // namespace

Binding binding_of(const Sharding& sharding, std::vector<int> allowed, const std::filesystem::path& root) {
  std::map<int, std::string> nodes;
  for (const int processor : allowed) nodes[processor] = node_of(processor, root);
  std::ranges::stable_sort(allowed, {}, [&](int processor) { return nodes[processor]; });
  // Every rank waits for the slowest, so a processor left over would be of no use.
  const int64_t count = std::ssize(allowed);
  const int64_t first = sharding.rank * count / sharding.ranks;
  Binding binding{{}, static_cast<int>(std::max<int64_t>(count / sharding.ranks, 1))};
  std::set<std::string> own;
  for (int64_t i = first; i < first + binding.threads; ++i) own.insert(nodes[allowed[i]]);
  for (const auto& [processor, node] : nodes) {
    if (own.contains(node)) binding.processors.push_back(processor);
  }
  return binding;
}

void bind_to(const Binding& binding) {
  std::vector<cpu_set_t> mask(binding.processors.back() / CPU_SETSIZE + 1);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  for (const int processor : binding.processors) CPU_SET_S(processor, bytes, mask.data());
  sched_setaffinity(0, bytes, mask.data());
}

}  // namespace farspan
