#include "engine/setup.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

#include "backends/reference/reference_backend.h"
#include "core/error.h"
#include "core/numbers.h"
#include "engine/request_limits.h"

namespace farspan {
namespace {

constexpr int kMostThreads = 1024;
constexpr int64_t kMostCacheBytes = int64_t{16} << 40;
constexpr int64_t kLargestCount = std::numeric_limits<int32_t>::max();
constexpr int64_t kStepScratch = int64_t{256} << 20;
constexpr int64_t kBuffers = int64_t{128} << 20;  // logits, and what the kernels keep
constexpr int64_t kMostTails = 64;
constexpr int64_t kMostSequences = 65536;  // that run at once
// On the high side, so that a first prompt is not cut needlessly. A few steps correct it.
constexpr double kFlopsPerThread = 2.5e11;

void check_count(const char* name, int64_t value, int64_t most) {
  require(1 <= value && value <= most, "{} must be from 1 to {}, got {}", name, most, value);
}

// Halves whichever part of the load saves the most, until the windows fit or each part is at its least.
void shed_load(LedgerOptions& size, const CacheLayout& layout, const WindowLoad& least, int64_t bytes) {
  while (layout.window_bytes(size) > bytes) {
    LedgerOptions best = size;
    for (const auto part : {&WindowLoad::sequences, &WindowLoad::step_tokens, &WindowLoad::tails}) {
      LedgerOptions less = size;
      less.window_load.*part =
          std::min(size.window_load.*part, std::max(least.*part, size.window_load.*part / 2));
      if (layout.window_bytes(less) < layout.window_bytes(best)) best = less;
    }
    if (layout.window_bytes(best) == layout.window_bytes(size)) return;
    size = best;
  }
}

}  // namespace

void check_options(const EngineOptions& options) {
  const std::string& dtype = options.dtype;
  require(dtype == "auto" || dtype == "bfloat16" || dtype == "float16" || dtype == "float32",
          "dtype must be 'auto', 'bfloat16', 'float16' or 'float32', got '{}'", dtype);
  require(options.device != "cuda", "device is 'cuda', but this build has no CUDA back end; use 'cpu'");
  require(options.device == "auto" || options.device == "cpu", "device must be 'auto' or 'cpu', got '{}'",
          options.device);
  require(options.kv_cache_dtype == "auto" || options.kv_cache_dtype == "fp8",
          "kv_cache_dtype must be 'auto' or 'fp8', got '{}'", options.kv_cache_dtype);
  const int64_t page = options.kvcache_block_size;
  require(16 <= page && page <= 4096 && std::has_single_bit(static_cast<uint64_t>(page)),
          "kvcache_block_size must be a power of two from 16 to 4096, got {}", page);
  check_count("max_num_seqs", options.max_num_seqs, kLargestCount);
  check_count("max_num_batched_tokens", options.max_num_batched_tokens, kLargestCount);
  if (options.threads) check_count("threads", *options.threads, kMostThreads);
  if (options.max_model_len) check_count("max_model_len", *options.max_model_len, kLargestCount);
  if (options.kv_memory) check_count("kv_memory", *options.kv_memory, kMostCacheBytes);
}

std::string chosen_instruction_set() {
  const std::vector<std::string> supported = supported_instruction_sets();
  const char* forced = std::getenv("FARSPAN_ISA");  // NOLINT(concurrency-mt-unsafe): nothing here sets it
  if (forced == nullptr || *forced == '\0') return supported.front();

  std::string name = forced;
  std::string choices;
  for (const std::string& set : supported) choices += set + ", ";
  require(name == "reference" || std::ranges::count(supported, name) > 0,
          "FARSPAN_ISA must be one that this processor runs ({}or reference), got '{}'", choices, name);
  return name;
}

Resources divide_resources(const EngineOptions& options, const Host& host, const WeightSizes& weights) {
  const int64_t memory = host.available_memory;
  // A large mixture of experts needs large steps, or each would read all the weights for a few tokens.
  const int64_t scratch = std::max(kStepScratch, std::min(weights.stored_bytes / 128, memory / 8));
  const int64_t value_bytes = options.dtype == "float32" ? 4 : 2;
  const int64_t common = weights.common_values * value_bytes;
  const int64_t left =
      memory - scratch - kBuffers - common - weights.expert_values * value_bytes - weights.coded_bytes;
  const bool fits = left >= memory / 10;
  const Packing if_later = fits || common <= memory / 4 ? Packing::at_first_use : Packing::at_each_use;
  // Weights that stay in their files need most of the memory as file cache.
  return {.threads = options.threads.value_or(std::min(host.threads, kMostThreads)),
          .packing = fits && weights.coded_bytes == 0 ? Packing::at_load : if_later,
          .weights_fit = fits,
          .spare_memory = fits ? left / 3 * 2 : memory / 4,
          .step_scratch = scratch};
}

std::unique_ptr<Backend> make_backend(const EngineOptions& options, const Resources& resources) {
  const std::string instruction_set = chosen_instruction_set();
  if (instruction_set == "reference") return make_reference_backend();
  return make_cpu_backend(
      {.arithmetic = options.dtype == "float32" ? Arithmetic::float32 : Arithmetic::fixed16,
       .threads = resources.threads,
       .instruction_set = instruction_set,
       .packing = resources.packing});
}

CacheFormat cache_format(const EngineOptions& options, const ModelSpec& spec) {
  if (options.kv_cache_dtype == "fp8") return CacheFormat::fp8;
  if (options.dtype == "float32") return CacheFormat::float32;
  return spec.prefers_fp8_cache && spec.weights.coded_bytes > 0 ? CacheFormat::fp8 : CacheFormat::bits16;
}

LedgerOptions size_cache(const EngineOptions& options, const Resources& resources, const ModelSpec& spec,
                         const CacheLayout& layout) {
  const int64_t budget = options.kv_memory.value_or(resources.spare_memory);
  const int64_t tokens_in_scratch =
      resources.step_scratch / std::max<int64_t>(spec.scratch_bytes_per_token, 1);
  LedgerOptions size{.page_tokens = layout.page_tokens,
                     .reuse_prefixes = options.enable_prefix_caching,
                     .windows = layout.windows,
                     .window_load = {.sequences = std::min(options.max_num_seqs, kMostSequences),
                                     .step_tokens = std::clamp<int64_t>(tokens_in_scratch, 1,
                                                                        options.max_num_batched_tokens),
                                     .tails = options.enable_prefix_caching ? kMostTails : 0}};
  shed_load(size, layout, {.sequences = 4, .step_tokens = 128, .tails = 4}, budget / 4);
  shed_load(size, layout, {.sequences = 1, .step_tokens = 16, .tails = 1}, budget / 2);

  const int64_t left = budget - layout.window_bytes(size);
  const int64_t all_wanted = std::min(
      kLargestCount, options.max_num_seqs * ceil_div(context_length(options, spec), size.page_tokens));
  size.pages = layout.page_bytes > 0 ? std::clamp<int64_t>(left / layout.page_bytes, 0, kLargestCount)
               : left >= 0           ? all_wanted
                                     : 0;
  if (!options.kv_memory) size.pages = std::clamp<int64_t>(size.pages, 1, all_wanted);
  return size;
}

SchedulerOptions size_scheduler(const EngineOptions& options, const Resources& resources,
                                const ModelSpec& spec, const CacheLayout& layout) {
  const LedgerOptions cache = size_cache(options, resources, spec, layout);
  require(cache.pages > 0, "kv_memory must be at least {} bytes, which is one page of {} tokens{}, got {}",
          layout.budget_for(1, cache), cache.page_tokens, layout.windows.empty() ? "" : " and the windows",
          options.kv_memory.value_or(0));
  return {.cache = cache,
          .max_sequences = cache.window_load.sequences,
          .max_step_tokens = cache.window_load.step_tokens,
          .cost = {.flops_per_token = spec.flops_per_token,
                   .flops_per_key = spec.flops_per_key,
                   .least_prompt_tokens =
                       std::clamp<int64_t>(16 * spec.tokens_per_expert_use, kLeastPromptTokens, 1024)},
          .flops_per_second = kFlopsPerThread * resources.threads};
}

}  // namespace farspan
