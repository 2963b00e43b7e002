#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace farspan {

constexpr int64_t kMebibyte = int64_t{1} << 20;

// What the machine and the process's cgroups, of either version and at every level, allow it. `root` is the
// folder that holds proc/ and sys/.

// Those of the calling thread's affinity mask. Never empty.
std::vector<int> allowed_processors();

// `processors`, or the whole ones in the CPU quota if those are fewer. At least 1.
int usable_threads(const std::filesystem::path& root = "/",
                   int64_t processors = std::ssize(allowed_processors()));

// Bytes that can be taken without swapping or meeting a limit. The file cache counts as available.
int64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace farspan
