#include "engine/setup.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

#include "backends/cpu/cpu_backend.h"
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
constexpr int64_t kWorkingMemory = kStepScratch + (int64_t{128} << 20);  // with logits and kernels' buffers
// On the high side, so that a first prompt is not cut needlessly. A few steps correct it.
constexpr double kFlopsPerThread = 2.5e11;

void check_count(const char* name, int64_t value, int64_t most) {
  require(1 <= value && value <= most, "{} must be from 1 to {}, got {}", name, most, value);
}

int64_t cache_pages(const EngineOptions& options, const Resources& resources, const ModelSpec& spec,
                    int64_t page_bytes) {
  if (options.kv_memory) {
    require(*options.kv_memory >= page_bytes,
            "kv_memory must be at least {} bytes, which is one page of {} tokens, got {}", page_bytes,
            options.kvcache_block_size, *options.kv_memory);
    return *options.kv_memory / page_bytes;
  }
  const int64_t per_sequence = ceil_div(context_length(options, spec), options.kvcache_block_size);
  return std::clamp<int64_t>(resources.spare_memory / page_bytes, 1, options.max_num_seqs * per_sequence);
}

}  // namespace

void check_options(const EngineOptions& options) {
  const std::string& dtype = options.dtype;
  require(dtype == "auto" || dtype == "bfloat16" || dtype == "float16" || dtype == "float32",
          "dtype must be 'auto', 'bfloat16', 'float16' or 'float32', got '{}'", dtype);
  require(options.device != "cuda", "device is 'cuda', but this build has no CUDA back end; use 'cpu'");
  require(options.device == "auto" || options.device == "cpu", "device must be 'auto' or 'cpu', got '{}'",
          options.device);
  require(options.kv_cache_dtype == "auto",
          "kv_cache_dtype must be 'auto', since this build has no other cache format, got '{}'",
          options.kv_cache_dtype);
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

Resources divide_resources(const EngineOptions& options, const Host& host, int64_t parameters) {
  const int64_t packed_bytes = parameters * (options.dtype == "float32" ? 4 : 2);
  const int64_t left = host.available_memory - packed_bytes - kWorkingMemory;
  const bool fits = left >= host.available_memory / 10;
  // Weights that stay in their files need most of the memory as file cache.
  return {.threads = options.threads.value_or(std::min(host.threads, kMostThreads)),
          .pack_at_load = fits,
          .spare_memory = fits ? left / 3 * 2 : host.available_memory / 4};
}

std::unique_ptr<Backend> make_backend(const EngineOptions& options, const Resources& resources) {
  const std::string instruction_set = chosen_instruction_set();
  if (instruction_set == "reference") return make_reference_backend();
  return make_cpu_backend(
      {.arithmetic = options.dtype == "float32" ? Arithmetic::float32 : Arithmetic::fixed16,
       .threads = resources.threads,
       .instruction_set = instruction_set,
       .pack_at_load = resources.pack_at_load});
}

SchedulerOptions size_scheduler(const EngineOptions& options, const Resources& resources,
                                const ModelSpec& spec, int64_t page_bytes) {
  const int64_t tokens_in_scratch = kStepScratch / std::max<int64_t>(spec.scratch_bytes_per_token, 1);
  return {.cache = {.pages = std::min(cache_pages(options, resources, spec, page_bytes), kLargestCount),
                    .page_tokens = options.kvcache_block_size,
                    .reuse_prefixes = options.enable_prefix_caching},
          .max_sequences = options.max_num_seqs,
          .max_step_tokens = std::clamp<int64_t>(tokens_in_scratch, 1, options.max_num_batched_tokens),
          .cost = {.flops_per_token = spec.flops_per_token, .flops_per_key = spec.flops_per_key},
          .flops_per_second = kFlopsPerThread * resources.threads};
}

}  // namespace farspan
