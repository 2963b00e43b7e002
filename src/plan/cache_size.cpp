#include "plan/cache_size.h"

#include <algorithm>

#include "core/error.h"
#include "core/function_ref.h"
#include "core/integers.h"

namespace farspan {
namespace {

constexpr int64_t kMaxSnapshots = 64;
constexpr int64_t kMaxStateSnapshots = 256;
constexpr int64_t kMaxSequences = 65536;  // running at once
constexpr WindowLoad kModestLoad{.sequences = 4, .step_tokens = 128, .snapshots = 4};
constexpr WindowLoad kMinLoad{.sequences = 1, .step_tokens = 16, .snapshots = 1};
// These first guesses are on the low side, so that a first long prompt holds up no other request. A few steps
// correct it.
constexpr double kFlopsPerThread = 5e10;
constexpr double kFlopsOfGpu = 2e13;

// Halves whichever part of the load saves the most, until it costs no more than `bytes` or each is at its
// minimum.
void shed_load(PageManagerOptions& size, FunctionRef<int64_t(const PageManagerOptions&)> cost,
               const WindowLoad& minimum, int64_t bytes) {
  while (cost(size) > bytes) {
    PageManagerOptions best = size;
    for (const auto part : {&WindowLoad::sequences, &WindowLoad::step_tokens, &WindowLoad::snapshots}) {
      PageManagerOptions less = size;
      less.window_load.*part =
          std::min(size.window_load.*part, std::max(minimum.*part, size.window_load.*part / 2));
      if (cost(less) < cost(best)) best = less;
    }
    if (cost(best) == cost(size)) return;
    size = best;
  }
}

std::string copies_of_state(const char* joint, const StateOptions& state) {
  return state.reserved_slots > 0 ? text("{} {} copies of the recurrent state", joint, state.reserved_slots)
                                  : "";
}

// Gives the states slots of their own, in a quarter of the budget if that holds one sequence and a snapshot.
void reserve_slots(CacheSize& size, const CacheLayout& layout) {
  StateOptions& state = size.page_manager.state;
  int64_t& sequences = size.page_manager.window_load.sequences;
  const int64_t each = size.page_manager.reuse_prefixes ? 3 : 2;
  state.max_snapshots = size.page_manager.reuse_prefixes ? kMaxStateSnapshots : 0;
  state.reserved_slots = state.max_slots =
      std::clamp(size.budget / 4 / layout.slot_bytes, each, 2 * sequences + state.max_snapshots);
  sequences = std::min(sequences, state.max_slots / each);
}

// Reserves the slots of one sequence. The others borrow pages, and snapshots at most half of the budget.
void share_slots(CacheSize& size, const CacheLayout& layout) {
  StateOptions& state = size.page_manager.state;
  state.reserved_slots = 2;
  state.slot_pages = ceil_div(layout.slot_bytes, layout.page_bytes);
  if (size.page_manager.reuse_prefixes)
    state.max_snapshots = std::clamp<int64_t>(size.budget / 2 / layout.slot_bytes, 1, kMaxStateSnapshots);
  state.max_slots = std::clamp(size.budget / layout.slot_bytes, state.reserved_slots,
                               2 * size.page_manager.window_load.sequences + state.max_snapshots);
}

void fit_in_memory(CacheSize& size, const ParsedOptions& options, const CacheLayout& layout,
                   int64_t context_pages) {
  PageManagerOptions& page_manager = size.page_manager;
  const auto windows = [&](const PageManagerOptions& load) { return layout.bounded_bytes(load); };
  shed_load(page_manager, windows, kModestLoad, size.budget / 4);
  shed_load(page_manager, windows, kMinLoad, size.budget / 2);

  const int64_t left = size.budget - windows(page_manager);
  const StateOptions& state = page_manager.state;
  const int64_t for_slots = (state.max_slots - state.reserved_slots) * state.slot_pages;
  const int64_t all_wanted = std::min(kMaxCachePages, options.max_num_seqs * context_pages + for_slots);
  if (left >= layout.page_bytes)
    page_manager.pages =
        layout.page_bytes > 0 ? std::min(left / layout.page_bytes, kMaxCachePages) : all_wanted;
  if (!options.kv_memory) page_manager.pages = std::clamp<int64_t>(page_manager.pages, 1, all_wanted);
  if (options.on_gpu() && !options.offloads())
    page_manager.pages = options.num_gpu_blocks.value_or(page_manager.pages);
  if (page_manager.pages > 0) return;
  size.shortfall = text("{} bytes, which is one page of {} tokens{}{}", layout.budget_for(1, page_manager),
                        page_manager.page_tokens, layout.windows.empty() ? "" : " and the windows",
                        copies_of_state(" and", state));
}

// Here the budget also pays for a step's activations, since the size of a step is what it decides.
void fit_over_disk(CacheSize& size, const ParsedOptions& options, const ModelSpec& spec,
                   const CacheLayout& layout, int64_t context_pages) {
  const auto min_tiers = [&](const WindowLoad& load) {
    // A chunk may begin in one page and end in another.
    return min_tier_sizes(layout, 2 * load.sequences + (load.step_tokens - 1) / layout.page_tokens,
                          context_pages);
  };
  const auto beside_tiers = [&](const PageManagerOptions& load) {
    return layout.bounded_bytes(load) + load.window_load.step_tokens * spec.scratch_bytes_per_token;
  };
  const auto min_cost = [&](const PageManagerOptions& load) {
    return beside_tiers(load) + min_tiers(load.window_load).bytes(layout);
  };
  PageManagerOptions& page_manager = size.page_manager;
  // The slots for open pages hold full ones meanwhile, so they may take most of the budget. Not so where some
  // are of gathered tracks, and would crowd out the indexer's keys.
  const int64_t max_cost = size.budget / 8 * 7;
  const int64_t generous = min_tiers(kMinLoad).hot_pages > 0 ? size.budget / 3 : max_cost;
  const int64_t states = page_manager.state.reserved_slots * layout.slot_bytes;
  shed_load(page_manager, beside_tiers, kModestLoad, states + (size.budget - states) / 4);
  shed_load(page_manager, min_cost,
            {.sequences = kModestLoad.sequences, .step_tokens = 1024, .snapshots = kMaxSnapshots}, generous);
  shed_load(page_manager, min_cost, kModestLoad, generous);
  shed_load(page_manager, min_cost, kMinLoad, max_cost);
  if (!options.kv_memory) size.budget = std::max(size.budget, min_cost(page_manager));
  if (min_cost(page_manager) > size.budget) {
    size.shortfall =
        text("{} bytes with kv_dir, which is two pages, one buffer to read through{} and the smallest step",
             min_cost(page_manager), copies_of_state(",", page_manager.state));
    return;
  }
  size.tiers = spread_budget(min_tiers(page_manager.window_load), layout,
                             size.budget - beside_tiers(page_manager), context_pages);
  page_manager.pages = std::min(size.tiers.scanned_slots, size.tiers.gathered_slots);
  page_manager.max_idle_pages = size.tiers.scanned_slots + 2 * context_pages;
}

}  // namespace

CacheSize size_cache(const ParsedOptions& options, const MemoryBudget& budget, const ModelSpec& spec,
                     const CacheLayout& layout, int64_t max_model_len) {
  const int64_t tokens_in_scratch = budget.step_scratch / std::max<int64_t>(spec.scratch_bytes_per_token, 1);
  CacheSize size{
      .budget = options.kv_memory.value_or(budget.default_cache),
      .page_manager = {.page_tokens = layout.page_tokens,
                       .reuse_prefixes = options.enable_prefix_caching,
                       .windows = layout.windows,
                       .window_load = {.sequences = std::min(options.max_num_seqs, kMaxSequences),
                                       .step_tokens = std::clamp<int64_t>(tokens_in_scratch, 1,
                                                                          options.max_num_batched_tokens),
                                       .snapshots = options.enable_prefix_caching ? kMaxSnapshots : 0}}};
  const int64_t context_pages = ceil_div(max_model_len + options.overrun_tokens, layout.page_tokens);
  if (!layout.states.empty()) {
    size.page_manager.state = {.max_drafts = layout.slot_drafts,
                               .snapshots_are_stored = options.kv_dir && options.enable_prefix_caching};
    options.kv_dir || layout.page_bytes == 0 ? reserve_slots(size, layout) : share_slots(size, layout);
  }
  options.kv_dir ? fit_over_disk(size, options, spec, layout, context_pages)
                 : fit_in_memory(size, options, layout, context_pages);
  return size;
}

SchedulerOptions size_scheduler(const ParsedOptions& options, const CacheSize& size, const ModelSpec& spec,
                                int threads) {
  const bool all_on_gpu = options.on_gpu() && !options.has_experts_in_ram();
  const double flops_of_rank = all_on_gpu ? kFlopsOfGpu : kFlopsPerThread * threads;
  SchedulerOptions scheduler{
      .cache = size.page_manager,
      .max_sequences = size.page_manager.window_load.sequences,
      .max_step_tokens = size.page_manager.window_load.step_tokens,
      .cost = {.flops_per_token = spec.flops_per_token,
               .flops_per_key = spec.flops_per_key,
               .min_prompt_tokens =
                   std::clamp<int64_t>(16 * spec.tokens_per_expert_use, kMinPromptTokens, 1024)},
      .flops_per_second = flops_of_rank * static_cast<double>(options.tensor_parallel_size)};
  if (!options.kv_dir) return scheduler;
  scheduler.tokens_in_memory = size.tiers.scanned_slots * size.page_manager.page_tokens;
  scheduler.has_light_attention = std::ranges::none_of(spec.tracks, &TrackSpec::value_in_key);
  return scheduler;
}

}  // namespace farspan
