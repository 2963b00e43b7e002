#include "plan/gpu_memory.h"

#include <algorithm>

#include "cache/tiers/offload.h"
#include "core/error.h"
#include "core/integers.h"
#include "platform/host_limits.h"

namespace farspan {
namespace {

constexpr double kUtilization = 0.9;
constexpr int64_t kKernelScratch = int64_t{1} << 30;  // split-K, index scores, logits, graphs
constexpr int64_t kUsualSlots = 8;
constexpr int64_t kMinPinned = int64_t{1} << 30;

// There are enough slots for a prefill to bring over one layer of a gathered track.
int64_t slots_for(const CacheLayout& layout, int64_t context_pages, int64_t spare) {
  const int64_t slot = Offload::slot_bytes(layout);
  int64_t slots = kUsualSlots;
  for (const TrackLayout& track : layout.tracks) {
    if (track.spec.top_k > 0) slots = std::max(slots, ceil_div(context_pages * track.page_bytes, slot));
  }
  return std::clamp<int64_t>(spare / slot, 1, slots);
}

}  // namespace

void check_weights_fit(const Plan& plan, const ModelSpec& spec, const DeviceInfo& gpu) {
  // A GPU holds blocks as it holds floats.
  const int64_t bytes = spec.weights.bytes_in(plan.formats.weights) - spec.weights.block_bytes +
                        code_bytes(plan.formats.weights, spec.weights.block_values);
  if (bytes <= gpu.free_bytes) return;
  throw OutOfDeviceMemory(text("out of GPU memory: {} MiB are needed, and {} of {} MiB are free",
                               ceil_div(bytes, kMebibyte), gpu.free_bytes / kMebibyte,
                               gpu.total_bytes / kMebibyte));
}

MemoryBudget gpu_budget(const Plan& plan, const ModelSpec& spec, const GpuMemory& measured) {
  const ParsedOptions& options = plan.options;
  const DeviceInfo& before = measured.before_weights;
  const DeviceInfo& after = measured.after_weights;
  const auto allowed = static_cast<int64_t>(options.gpu_memory_utilization.value_or(kUtilization) *
                                            static_cast<double>(after.total_bytes));
  const int64_t left = std::min(after.free_bytes, allowed - (before.free_bytes - after.free_bytes));
  const int64_t tokens =
      std::min(options.max_num_batched_tokens, left / 8 / std::max<int64_t>(spec.scratch_bytes_per_token, 1));
  MemoryBudget budget;
  budget.step_scratch = std::max<int64_t>(tokens, 1) * spec.scratch_bytes_per_token;
  // The kernels keep rounded copies of a step's activations, and an arena is never exactly full.
  budget.default_cache = std::max<int64_t>(left - 3 * budget.step_scratch - kKernelScratch, 0);
  if (!options.offloads()) return budget;

  // Pinning is slow and takes the memory at once, so the default pins only two contexts.
  const CacheLayout& layout = plan.layout;
  const int64_t context_pages = ceil_div(plan.max_model_len, layout.page_tokens);
  budget.gpu_slots = options.num_gpu_blocks.value_or(slots_for(layout, context_pages, budget.default_cache));
  budget.default_cache =
      std::min(measured.host_memory / 2, std::max(kMinPinned, 2 * context_pages * layout.page_bytes));
  return budget;
}

}  // namespace farspan
