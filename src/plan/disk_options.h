#pragma once

// From a loaded model to the key, the label and the folder of its disk tier.

#include <filesystem>
#include <string>

#include "cache/disk/disk_tier.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "farspan/engine.h"
#include "models/model.h"
#include "parallel/process_group.h"

namespace farspan {

// All that an entry's values depend on, beside its tokens, the layout and the rank.
struct CacheOrigin {
  const Checkpoint& checkpoint;
  const Config& config;
  const ModelSpec& spec;
  std::string processor;
  int weight_bits = 0;
  CacheFormat format = CacheFormat::bits16;
};

// `options` has a kv_dir. The ranks of a team call it together.
DiskOptions disk_options(const EngineOptions& options, const CacheOrigin& origin, Folder::Mode mode,
                         ProcessGroup& process_group);

// Whether a label is of an earlier arithmetic version. It is for listings; a refresh goes by keys.
bool is_outdated_label(const std::string& label);

}  // namespace farspan
