// Reads the machine's cores with hwloc. It is loaded at run time, so that a built wheel runs without it.

#include "platform/topology.h"

#if __has_include(<hwloc/autogen/config.h>)
#include <hwloc.h>
#endif

#if defined(HWLOC_API_VERSION) && HWLOC_API_VERSION >= 0x00020500
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "core/finally.h"

namespace farspan {
namespace {

// Most processors let a few cores reach a slightly higher clock, which they do not hold when all are busy.
constexpr double kMinFullSpeed = 0.85;
// At the same clock, Intel's efficient cores multiply vectors of half the width.
constexpr double kAtomSpeed = 0.5;

void* library() {
  static void* const handle = dlopen("libhwloc.so.15", RTLD_NOW);
  return handle;
}
#define FARSPAN_HWLOC(name) reinterpret_cast<decltype(&hwloc_##name)>(dlsym(library(), "hwloc_" #name))

// Returns a number in proportion to the speed of a core, or 0 if nothing is known of it.
double capacity_of(hwloc_topology_t topology, hwloc_const_cpuset_t core) {
  const int kind = FARSPAN_HWLOC(cpukinds_get_by_cpuset)(topology, core, 0);
  unsigned count = 0;
  hwloc_info_s* infos = nullptr;
  if (kind < 0 || FARSPAN_HWLOC(cpukinds_get_info)(topology, kind, nullptr, nullptr, &count, &infos, 0) != 0)
    return 0;
  const auto value_of = [&](std::string_view name) {
    const auto* found =
        std::find_if(infos, infos + count, [&](const hwloc_info_s& info) { return info.name == name; });
    return found != infos + count ? found->value : "";
  };
  const double clock = std::strtod(value_of("FrequencyMaxMHz"), nullptr);
  const std::string_view type = value_of("CoreType");
  if (!type.empty()) return std::max(clock, 1.0) * (type == "IntelAtom" ? kAtomSpeed : 1);
  const double capacity = std::strtod(value_of("LinuxCapacity"), nullptr);
  return capacity > 0 ? capacity : clock;
}

}  // namespace

std::vector<Core> read_cores() {
  hwloc_topology_t topology = nullptr;
  if (library() == nullptr || FARSPAN_HWLOC(topology_init)(&topology) != 0) return {};
  const Finally destroy([&] { FARSPAN_HWLOC(topology_destroy)(topology); });
  constexpr auto kFlags = HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING;
  if (FARSPAN_HWLOC(topology_set_flags)(topology, kFlags) != 0 || FARSPAN_HWLOC(topology_load)(topology) != 0)
    return {};

  const auto next_bit = FARSPAN_HWLOC(bitmap_next);
  const int depth = FARSPAN_HWLOC(get_type_depth)(topology, HWLOC_OBJ_CORE);
  std::vector<Core> cores;
  double fastest = 0;
  for (hwloc_obj_t object = FARSPAN_HWLOC(get_obj_by_depth)(topology, depth, 0); object != nullptr;
       object = object->next_cousin) {
    Core& core = cores.emplace_back();
    for (int i = next_bit(object->cpuset, -1); i >= 0; i = next_bit(object->cpuset, i))
      core.processors.push_back(i);
    core.node = std::max(next_bit(object->nodeset, -1), 0);
    core.speed = capacity_of(topology, object->cpuset);
    fastest = std::max(fastest, core.speed);
  }
  for (Core& core : cores)
    core.speed = core.speed > 0 && core.speed < kMinFullSpeed * fastest ? core.speed / fastest : 1;
  return cores;
}

}  // namespace farspan
#else
std::vector<farspan::Core> farspan::read_cores() { return {}; }
#endif
