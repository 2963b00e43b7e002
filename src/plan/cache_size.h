#pragma once

// From a budget to the sizes of the cache and of a step.

#include <cstdint>
#include <string>

#include "cache/disk/disk_tier.h"
#include "cache/layout.h"
#include "cache/tiers/sizes.h"
#include "plan/setup.h"
#include "scheduler/scheduler.h"

namespace farspan {

struct CacheSize {
  // Refuses a budget that is too small.
  CacheSize checked() const;

  int64_t budget = 0;
  PageManagerOptions page_manager;  // its pages are those in memory
  TierSizes tiers{};                // with kv_dir
  std::string shortfall{};          // if it is too small: what would do
};

CacheSize size_cache(const ParsedOptions& options, const Resources& resources, const ModelSpec& spec,
                     const CacheLayout& layout);

SchedulerOptions size_scheduler(const CacheSize& size, const Resources& resources, const ModelSpec& spec,
                                const DiskTier* disk);

}  // namespace farspan
