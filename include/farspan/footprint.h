#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "farspan/engine.h"

namespace farspan {

// The tracks of one kind, over all layers.
struct TrackFootprint {
  std::string name;
  int64_t count = 0;
  int64_t tokens_per_row = 1;
  bool bounded = false;  // it keeps only its latest rows
  int64_t bytes = 0;     // for one sequence, between steps
};

// What a model would take for one sequence, and what this machine has.
struct Footprint {
  std::string model_type;
  int64_t max_model_len = 0;
  std::string kv_cache_dtype;  // "auto" resolved
  int64_t weight_bytes = 0;    // as published, less what is never read
  bool weights_fit = false;    // in memory; if not, they are read from their files as they are needed
  std::vector<TrackFootprint> tracks;
  int64_t kv_bytes_per_token = 0;
  int64_t cache_bytes = 0;
  int64_t cache_budget = 0;  // kv_memory, or what an engine would choose
  bool cache_fits = false;
  int64_t available_memory = 0;
};

// Reads only the folder's config.json.
Footprint footprint(const std::filesystem::path& folder, int64_t context, const EngineOptions& options = {});

}  // namespace farspan
