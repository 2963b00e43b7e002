#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace farspan {

struct SystemInfo {
  std::string version;
  int arithmetic_version = 0;                 // changes whenever the bits of a result may
  std::string instruction_set;                // the one that an engine would use, FARSPAN_ISA heeded
  std::vector<std::string> instruction_sets;  // those that this processor runs, fastest first
  int threads = 0;                            // the physical cores that affinity and the cgroup allow
  int64_t available_memory = 0;               // bytes, within the cgroup's limit
};

SystemInfo system_info();

}  // namespace farspan
