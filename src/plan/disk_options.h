#pragma once

// From a plan and a checkpoint to the key, the label and the folder of the disk tier.

#include <span>
#include <string>

#include "cache/disk/disk_tier.h"
#include "checkpoint/checkpoint.h"
#include "core/sharding.h"
#include "parallel/process_group.h"
#include "plan/plan.h"

namespace farspan {

// What an entry's values depend on, beside its tokens and the plan.
struct CacheOrigin {
  Sharding sharding{};
  std::string weights;      // the identities of the files that any rank reads
  std::string config;       // its identity, with the overrides
  bool has_blocks = false;  // whether any weights are blocks; only then does the activations' format matter
};

// Returns the text of the disk key: the plan's decisions, and then the identity of the files, which a plan
// does not read. DiskTier adds the layout. A change to this text orphans users' caches.
std::string disk_identity(const Plan& plan, const CacheOrigin& origin);

// The plan has a kv_dir. All ranks call this together.
DiskOptions disk_options(const Plan& plan, const ModelSpec& spec, const Checkpoint& checkpoint,
                         const Config& config, Folder::Mode mode, ProcessGroup& process_group);

// The bits depend on which processor runs what, so a choice that follows the free memory could miss a
// kv_dir's entries. Returns the index of the first plan that has some there, or else 0. All ranks call this
// together.
size_t first_with_entries(std::span<const Plan> plans, const ModelSpec& spec, const Checkpoint& checkpoint,
                          const Config& config, ProcessGroup& process_group);

// Whether a label is of an earlier arithmetic version. Only listings ask; a refresh goes by keys.
bool is_outdated_label(const std::string& label);

}  // namespace farspan
