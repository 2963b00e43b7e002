#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "cache/disk/disk_tier.h"
#include "cache/growth.h"
#include "cache/page_store.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "farspan/engine.h"
#include "models/model.h"
#include "parallel/process_group.h"
#include "plan/plan.h"
#include "platform/descriptors.h"
#include "platform/thread_pool.h"

namespace farspan {

// How the library's own callers may open a model, beyond the public options.
struct ModelSlice {
  LayerRange layer_range{};    // without the head, readers get no logits
  int64_t start_position = 0;  // the position that RoPE gives a sequence's first token
  bool refreshes_cache = false;
  int64_t overrun_tokens = 0;  // a completion may run so far past max_model_len, as nano-vllm's do
};

// A plan that has been carried out: one rank's shard of a model on its back end, and the memory of its KV
// cache. The members stand in the order in which they are made, and later ones refer to earlier ones.
struct LoadedModel {
  // All ranks load together. `system_root` holds proc/ and sys/.
  LoadedModel(const std::filesystem::path& folder, const EngineOptions& options,
              const ModelSlice& model_slice, ProcessGroup& process_group,
              const std::filesystem::path& system_root);
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;

  // Returns the host's threads that are free between ops.
  ThreadPool& thread_pool() const {
    ThreadPool* pool = (expert_backend ? expert_backend : backend)->thread_pool();
    return pool != nullptr ? *pool : ThreadPool::alone();
  }

  DescriptorReserve descriptors;
  ModelSlice slice;  // the caller's slice, with this rank's sharding filled in
  Config config;
  Checkpoint checkpoint;
  ModelSpec spec;  // the model as described before loading, so its tracks have no balance
  Plan plan;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Backend> expert_backend;  // null without experts in RAM
  std::unique_ptr<Model> model;
  std::unique_ptr<DiskTier> disk;  // null without kv_dir
  std::optional<CacheGrowth> growth;
  std::unique_ptr<PageStore> store;
  std::unique_ptr<Exchange> exchange;  // null for a lone rank
  SchedulerOptions scheduler_options;  // the plan's, with the tiers and the pages that the disk adds
  ModelInfo info;
  std::map<std::string, std::string> kernels;
};

}  // namespace farspan
