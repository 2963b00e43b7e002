#include "platform/host_limits.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include "platform/file.h"
#include "platform/topology.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

// The stream is empty if the file is absent. A File opens even when a server's clients have taken all
// descriptors.
std::istringstream contents_of(const fs::path& file) {
  try {
    return std::istringstream(File(file, O_RDONLY).read_rest());
  } catch (const std::system_error&) {
    return {};
  }
}

// Returns word `index` of a file as a number, or nothing if the file is absent or has "max" there.
std::optional<int64_t> read_number(const fs::path& file, int index = 0) {
  std::istringstream in = contents_of(file);
  int64_t number = 0;
  for (int i = 0; i <= index; ++i) in >> number;
  return in ? std::optional(number) : std::nullopt;
}

// Returns the number after the word `name`.
std::optional<int64_t> read_field(const fs::path& file, const std::string& name) {
  std::istringstream in = contents_of(file);
  int64_t number = 0;
  for (std::string word; in >> word;) {
    if (word == name && in >> number) return number;
  }
  return std::nullopt;
}

bool lists(const std::string& commas, const std::string& item) {
  return ("," + commas + ",").find("," + item + ",") != std::string::npos;
}

// Returns the process's group in the hierarchy of a version 1 controller, or in version 2's if that is empty.
fs::path own_group(const fs::path& root, const std::string& controller) {
  std::istringstream in = contents_of(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(in, id, ':') && std::getline(in, controllers, ':') && std::getline(in, group)) {
    if (lists(controllers, controller)) return group;
  }
  return {};
}

// Returns the folders of the process's group and of each one above it, as far as they are mounted.
std::vector<fs::path> group_folders(const fs::path& root, const std::string& controller) {
  const fs::path group = own_group(root, controller);
  std::vector<fs::path> folders;
  std::istringstream mounts = contents_of(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // id parent device top mount-point options [optional fields] - type source controllers
    std::istringstream in(line);
    std::string word;
    std::string top;
    std::string mount_point;
    std::string type;
    std::string controllers;
    in >> word >> word >> word >> top >> mount_point;
    while (word != "-" && in) in >> word;
    in >> type >> word >> controllers;
    if (controller.empty() ? type != "cgroup2" : type != "cgroup" || !lists(controllers, controller))
      continue;

    // A container's mount shows only the groups from `top` down.
    folders.push_back(root / fs::path(mount_point).relative_path());
    for (const fs::path& name : group.lexically_relative(top)) {
      if (name == "." || name == "..") break;
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

struct MemoryFiles {
  const char* controller;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};

constexpr std::array<MemoryFiles, 3> kMemoryFiles{{
    {"", "memory.max", "memory.current", ""},
    {"", "memory.high", "memory.current", ""},
    {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
}};

int64_t unreclaimable_bytes(const fs::path& folder, const MemoryFiles& files) {
  int64_t bytes = read_number(folder / files.usage).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"}) {
    bytes -= read_field(folder / "memory.stat", std::string(files.stat_prefix) + cache).value_or(0);
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace

std::vector<int> allowed_processors() {
  std::array<cpu_set_t, 16> mask{};  // One set holds only 1024 processors.
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return {0};
  std::vector<int> processors;
  for (int processor = 0; processor < 8 * int{sizeof(mask)}; ++processor) {
    if (CPU_ISSET_S(processor, sizeof(mask), mask.data())) processors.push_back(processor);
  }
  return processors;
}

int usable_threads() { return usable_threads("/", std::ssize(allowed_cores())); }

int usable_threads(const fs::path& root, int64_t cores) {
  int64_t threads = cores;
  // The quota is rounded down: threads wait for each other, so one that is throttled stalls them all.
  const auto heed = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period && *quota > 0 && *period > 0) threads = std::min(threads, *quota / *period);
  };
  for (const fs::path& folder : group_folders(root, "")) {
    heed(read_number(folder / "cpu.max"), read_number(folder / "cpu.max", 1));
  }
  for (const fs::path& folder : group_folders(root, "cpu")) {
    heed(read_number(folder / "cpu.cfs_quota_us"), read_number(folder / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<int64_t>(threads, 1));
}

int64_t available_memory(const fs::path& root) {
  const std::optional<int64_t> kibibytes = read_field(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const MemoryFiles& files : kMemoryFiles) {
    for (const fs::path& folder : group_folders(root, files.controller)) {
      if (const std::optional<int64_t> limit = read_number(folder / files.limit)) {
        bytes = std::min(bytes, *limit - unreclaimable_bytes(folder, files));
      }
    }
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace farspan
