#include "plan/gpu_memory.h"

#include <algorithm>

#include "cache/tiers/offload.h"
#include "core/error.h"
#include "core/integers.h"
#include "engine/request_limits.h"
#include "platform/host_limits.h"

namespace farspan {
namespace {

constexpr double kUtilization = 0.9;
constexpr int64_t kKernelScratch = int64_t{1} << 30;  // split-K, index scores, logits, graphs
constexpr int64_t kUsualSlots = 8;
constexpr int64_t kMinPinned = int64_t{1} << 30;

// So many that a prefill can bring over one layer of a gathered track.
int64_t slots_for(const CacheLayout& layout, int64_t context_pages, int64_t spare) {
  const int64_t slot = Offload::slot_bytes(layout);
  int64_t slots = kUsualSlots;
  for (const TrackLayout& track : layout.tracks) {
    if (track.spec.top_k > 0) slots = std::max(slots, ceil_div(context_pages * track.page_bytes, slot));
  }
  return std::clamp<int64_t>(spare / slot, 1, slots);
}

}  // namespace

void check_weights_fit(const EngineOptions& options, const DeviceInfo& gpu, const WeightSizes& weights) {
  const int64_t bytes =
      weights.bytes_in(options.dtype == "float32" ? WeightFormat::float32 : WeightFormat::bits16);
  if (bytes <= gpu.free_bytes) return;
  throw OutOfDeviceMemory(text("out of GPU memory: {} MiB are needed, and {} of {} MiB are free",
                               ceil_div(bytes, kMebibyte), gpu.free_bytes / kMebibyte,
                               gpu.total_bytes / kMebibyte));
}

Resources share_gpu(const EngineOptions& options, Resources resources, const DeviceInfo& before,
                    const DeviceInfo& after, const ModelSpec& spec, const CacheLayout& layout,
                    int64_t ranks_on_host) {
  const auto allowed = static_cast<int64_t>(options.gpu_memory_utilization.value_or(kUtilization) *
                                            static_cast<double>(after.total_bytes));
  const int64_t left = std::min(after.free_bytes, allowed - (before.free_bytes - after.free_bytes));
  const int64_t tokens =
      std::min(options.max_num_batched_tokens, left / 8 / std::max<int64_t>(spec.scratch_bytes_per_token, 1));
  resources.on_gpu = true;
  resources.step_scratch = std::max<int64_t>(tokens, 1) * spec.scratch_bytes_per_token;
  // The kernels keep rounded copies of a step's activations, and an arena is never exactly full.
  resources.spare_memory = std::max<int64_t>(left - 3 * resources.step_scratch - kKernelScratch, 0);
  if (!offloads(options)) return resources;

  // Pinning is slow and takes the memory at once, so it is not for all that might be reused.
  const int64_t context_pages = ceil_div(context_length(options, spec), layout.page_tokens);
  resources.gpu_slots =
      options.num_gpu_blocks.value_or(slots_for(layout, context_pages, resources.spare_memory));
  resources.spare_memory = std::min(available_memory() / 2 / ranks_on_host,
                                    std::max(kMinPinned, 2 * context_pages * layout.page_bytes));
  return resources;
}

void on_device(Device* device, std::string_view advice, FunctionRef<void()> body) {
  if (device == nullptr) return body();
  try {
    device->enter(body);
  } catch (const OutOfDeviceMemory& error) {
    throw OutOfDeviceMemory(text("{}; {}", error.what(), advice));
  }
}

}  // namespace farspan
