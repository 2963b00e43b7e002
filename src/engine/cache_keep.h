#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cache/disk/disk_tier.h"
#include "parallel/process_group.h"

namespace farspan {

// The prefix of a document, whose whole pages are to stay in the kv_dir.
struct KeepOrder {
  std::string document{};  // its id
  std::vector<int32_t> tokens{};
  bool syncs = false;  // If the folder holds all of it, that is to outlast a power cut.
  Salt salt = 0;
};

// Keeps a prefix from eviction from now on, in place of the document's earlier one, and computes nothing.
// Returns whether every rank's folder holds all of it. It refuses a
// prefix that does not fit beside those that are kept already. All ranks call this together, between steps.
bool keep_prefix(const KeepOrder& order, DiskTier& disk, const CacheLayout& layout,
                 ProcessGroup& process_group);

}  // namespace farspan
