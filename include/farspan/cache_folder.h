#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace farspan {

// A sequence of tokens that no other stored one continues.
struct CachedPrefix {
  int64_t tokens = 0;
  double last_used = 0;  // seconds since 1970
};

// What a kv_dir holds under one key. Damaged files, and those of another format version, have an empty one.
struct CachedModel {
  std::string key;
  std::string label;
  int64_t files = 0;
  int64_t bytes = 0;
  int64_t tokens = 0;                  // shared ones count once
  std::vector<CachedPrefix> prefixes;  // the latest first
};

struct ClearedCache {
  int64_t files = 0;
  int64_t bytes = 0;
  int64_t files_kept = 0;  // since a running request reads them
};

// Both throw FileError if `kv_dir` is no folder. They touch only what Farspan wrote, and engines may be
// running.
std::vector<CachedModel> list_cache(const std::filesystem::path& kv_dir);
ClearedCache clear_cache(const std::filesystem::path& kv_dir);

}  // namespace farspan
