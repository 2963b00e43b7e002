#pragma once

// From a memory budget to the sizes of the KV cache and of a step.

#include <cstdint>
#include <limits>
#include <string>

#include "cache/layout.h"
#include "cache/tiers/sizes.h"
#include "models/model.h"
#include "plan/options.h"
#include "scheduler/scheduler.h"

namespace farspan {

constexpr int64_t kMaxCachePages = std::numeric_limits<PageId>::max();

// The memory that the weights leave.
struct MemoryBudget {
  int64_t default_cache = 0;  // bytes that the KV cache may take when kv_memory is unset
  int64_t step_scratch = 0;   // bytes for a step's activations
  int64_t gpu_slots = 0;      // that an offloaded cache passes through
};

struct CacheSize {
  int64_t budget = 0;               // bytes
  PageManagerOptions page_manager;  // its pages are those in memory
  TierSizes tiers{};                // used only with kv_dir
  std::string shortfall{};          // names the budget that would do, if this one is too small
};

CacheSize size_cache(const ParsedOptions& options, const MemoryBudget& budget, const ModelSpec& spec,
                     const CacheLayout& layout, int64_t max_model_len);

SchedulerOptions size_scheduler(const ParsedOptions& options, const CacheSize& size, const ModelSpec& spec,
                                int threads);

}  // namespace farspan
