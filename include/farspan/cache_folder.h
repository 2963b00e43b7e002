#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "farspan/engine.h"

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
  bool outdated = false;  // an earlier release wrote it, and no engine uses it until it is refreshed
};

struct ClearedCache {
  int64_t files = 0;
  int64_t bytes = 0;
  int64_t files_kept = 0;  // a running request reads these
};

// Both throw FileError if `kv_dir` is no folder. They touch only what Farspan wrote, and engines may be
// running.
std::vector<CachedModel> list_cache(const std::filesystem::path& kv_dir);
ClearedCache clear_cache(const std::filesystem::path& kv_dir);

struct RefreshedCache {
  int64_t tokens = 0;  // tokens with new entries; shared ones count once
  int64_t files_removed = 0;
  int64_t bytes_removed = 0;
  bool interrupted = false;
  std::vector<std::string> failures;  // one for each prefix that could not be computed, and is left
  std::vector<CachedModel> others;    // all that the folder holds afterwards under other keys
};

// It is called with the number of tokens that are done, and their total.
using RefreshProgress = std::function<void(int64_t, int64_t)>;

// Computes again what an engine of an earlier release, with this model and these options, stored in
// `options.kv_dir`. An old entry is removed once its new one is on the disk, and nothing else is. If there is
// no room for that, it throws FileError. However it ends, another call goes on from there.
RefreshedCache refresh_cache(const std::filesystem::path& folder, EngineOptions options,
                             const RefreshProgress& progress = {}, const Interrupt& interrupt = {});

}  // namespace farspan
