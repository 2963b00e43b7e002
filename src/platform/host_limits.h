#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace farspan {

constexpr int64_t kMebibyte = int64_t{1} << 20;

// These functions say what the machine and the process's cgroups, of either version and at every level, allow
// the process. `root` is the folder that holds proc/ and sys/.

// Returns the processors in the calling thread's affinity mask, and at least one.
std::vector<int> allowed_processors();

// Returns `cores`, or the whole processors in the CPU quota if those are fewer, and at least 1.
int usable_threads(const std::filesystem::path& root, int64_t cores);
// The same for the physical cores in the calling thread's affinity mask.
int usable_threads();

// Returns the bytes that can be taken without swapping or meeting a limit. The file cache counts as
// available.
int64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace farspan
