#pragma once

// How an engine shares out a GPU's memory, and what it says when that runs out.

#include <string_view>

#include "cache/layout.h"
#include "core/function_ref.h"
#include "plan/setup.h"

namespace farspan {

// The disk lies below pinned memory, so kv_dir implies it.
inline bool offloads(const EngineOptions& options) {
  return options.device == "cuda" && (options.enable_cpu_offload || options.kv_dir);
}

// Throws OutOfDeviceMemory at once if the weights cannot fit.
void check_weights_fit(const EngineOptions& options, const DeviceInfo& gpu, const WeightSizes& weights);

// `before` and `after` are of the loading of the weights. So many ranks pin the host's memory.
Resources share_gpu(const EngineOptions& options, Resources resources, const DeviceInfo& before,
                    const DeviceInfo& after, const ModelSpec& spec, const CacheLayout& layout,
                    int64_t ranks_on_host);

// Runs `body` on the device, if there is one. If memory runs out, the error ends with `advice`.
void on_device(Device* device, std::string_view advice, FunctionRef<void()> body);

constexpr std::string_view kWeightsAdvice =
    "the weights do not fit; use a quantised checkpoint, a larger tensor_parallel_size, or device='cpu'";
constexpr std::string_view kCacheAdvice =
    "the cache does not fit; lower gpu_memory_utilization, num_gpu_blocks or kv_memory, or set "
    "enable_cpu_offload";
constexpr std::string_view kOffloadAdvice =
    "the cache does not fit; lower kv_memory, which is pinned, or num_gpu_blocks";
constexpr std::string_view kStepAdvice =
    "a step does not fit beside the cache; lower gpu_memory_utilization or max_num_batched_tokens";

}  // namespace farspan
