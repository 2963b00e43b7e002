#include "platform/topology.h"

#include <sched.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "platform/host_limits.h"

namespace farspan {
namespace {

template <class Predicate>
std::vector<int> processors_of(std::span<const Core> cores, const Predicate& is_wanted) {
  std::vector<int> processors;
  for (const Core& core : cores) {
    if (is_wanted(core)) processors.insert(processors.end(), core.processors.begin(), core.processors.end());
  }
  std::ranges::sort(processors);
  return processors;
}

}  // namespace

std::vector<Core> allowed_cores() {
  static const std::vector<Core> all = read_cores();
  return cores_among(all, allowed_processors());
}

std::vector<Core> cores_among(std::span<const Core> cores, std::span<const int> processors) {
  std::set<int> left(processors.begin(), processors.end());
  std::vector<Core> among;
  for (Core core : cores) {
    std::erase_if(core.processors, [&](int processor) { return left.erase(processor) == 0; });
    if (!core.processors.empty()) among.push_back(std::move(core));
  }
  for (const int processor : left) among.push_back({{processor}});
  return among;
}

std::vector<WorkerPlace> place_workers(std::span<const Core> cores, int threads) {
  std::map<std::pair<double, int>, int> earlier;
  std::vector<std::tuple<double, int, int>> by_merit;
  for (const Core& core : cores)
    by_merit.emplace_back(-core.speed, earlier[{core.speed, core.node}]++, core.node);
  std::ranges::sort(by_merit);

  std::vector<WorkerPlace> places;
  std::set<int> nodes;
  std::set<double> speeds;
  for (int worker = 0; worker < threads; ++worker) {
    const auto [slowness, index, node] = by_merit[worker % by_merit.size()];
    places.push_back({node, -slowness});
    nodes.insert(node);
    speeds.insert(-slowness);
  }
  std::ranges::stable_sort(places, {},
                           [](const WorkerPlace& place) { return std::pair(place.node, -place.speed); });
  if (nodes.size() == 1 && speeds.size() == 1) return places;
  for (WorkerPlace& place : places) {
    place.processors = processors_of(cores, [&](const Core& core) {
      return core.node == place.node && (speeds.size() == 1 || core.speed == place.speed);
    });
  }
  return places;
}

Binding binding_of(const Sharding& sharding, std::vector<Core> cores) {
  std::ranges::stable_sort(cores, {}, &Core::node);
  // Every rank waits for the slowest, so a core left over would be of no use.
  const int64_t count = std::ssize(cores);
  const int64_t first = sharding.rank * count / sharding.ranks;
  const int64_t threads = std::max<int64_t>(count / sharding.ranks, 1);
  const auto is_on_own_node = [&](const Core& core) {
    return cores[first].node <= core.node && core.node <= cores[first + threads - 1].node;
  };
  return {processors_of(cores, is_on_own_node), static_cast<int>(threads)};
}

void bind_to(std::span<const int> processors) {
  if (processors.empty()) return;
  std::vector<cpu_set_t> mask(std::ranges::max(processors) / CPU_SETSIZE + 1);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  for (const int processor : processors) CPU_SET_S(processor, bytes, mask.data());
  sched_setaffinity(0, bytes, mask.data());
}

}  // namespace farspan
