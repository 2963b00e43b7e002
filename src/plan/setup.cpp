#include "plan/setup.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

#include "backends/cuda/cuda_backend.h"
#include "backends/reference/reference_backend.h"
#include "core/error.h"

namespace farspan {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int64_t kMaxRanks = 1024;
constexpr int64_t kMaxCacheBytes = int64_t{16} << 40;
constexpr int64_t kMaxDiskBytes = int64_t{1} << 60;
constexpr int64_t kLargestCount = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxOverrun = int64_t{1} << 24;
constexpr int64_t kMaxGpuBlocks = int64_t{1} << 24;
constexpr int64_t kStepScratch = int64_t{256} << 20;
constexpr int64_t kBuffers = int64_t{128} << 20;  // logits, and what the kernels keep

void check_count(const char* name, int64_t value, int64_t most) {
  require(1 <= value && value <= most, "{} must be from 1 to {}, got {}", name, most, value);
}

}  // namespace

StoredBits stored_bits(const EngineOptions& options, const ModelSpec& spec) {
  if (options.dtype == "float32") return {32, 32};
  const bool packable = std::ranges::all_of(spec.tracks, &TrackSpec::is_packable);
  require(packable || options.kv_cache_dtype != "int8",
          "kv_cache_dtype 'int8' is for keys and values by head, which {} has not; use 'fp8'",
          spec.model_type);
  if (options.device == "cuda" || chosen_instruction_set() == "reference") return {};
  StoredBits bits;
  if (options.dtype == "bfloat16") bits = {12, 12};
  // Where a near tie between experts falls the other way, the error is large, and 12 bits make that too
  // likely.
  if (options.dtype == "auto" && !spec.has_experts) {
    // They hold most values of bfloat16 exactly, but none of a finer format.
    bits = {2 * spec.weights.bf16_values > spec.weights.common_values ? 12 : 16, 12};
  }
  // Row pages have no form of 12 bits.
  if (!packable || options.kv_cache_dtype == "fp8" || options.kv_cache_dtype == "float16") bits.pages = 16;
  return {options.quantization ? 8 : bits.weights, options.kv_cache_dtype == "int8" ? 8 : bits.pages};
}

void check_options(const EngineOptions& options) {
  const std::string& dtype = options.dtype;
  require(dtype == "auto" || dtype == "bfloat16" || dtype == "float16" || dtype == "float32",
          "dtype must be 'auto', 'bfloat16', 'float16' or 'float32', got '{}'", dtype);
  require(options.device == "auto" || options.device == "cpu" || options.device == "cuda",
          "device must be 'auto', 'cpu' or 'cuda', got '{}'", options.device);
  if (const std::optional<double> share = options.gpu_memory_utilization)
    require(0 < *share && *share <= 1, "gpu_memory_utilization must be above 0 and at most 1, got {}",
            *share);
  if (options.quantization || options.kv_cache_dtype == "int8") {
    const char* name = options.quantization ? "quantization" : "kv_cache_dtype 'int8'";
    require(dtype != "float32", "{} rounds, and dtype 'float32' must not; leave one of them out", name);
    require(options.device != "cuda" && chosen_instruction_set() != "reference",
            "{} runs only on the CPU's tuned kernels", name);
  }
  if (options.device == "cuda") {
    if (options.num_gpu_blocks) check_count("num_gpu_blocks", *options.num_gpu_blocks, kMaxGpuBlocks);
    const std::string obstacle = cuda_obstacle();
    require(obstacle.empty(), "device is 'cuda', but {}", obstacle);
  }
  const std::string& cache = options.kv_cache_dtype;
  require(cache == "auto" || cache == "float16" || cache == "fp8" || cache == "int8",
          "kv_cache_dtype must be 'auto', 'float16', 'fp8' or 'int8', got '{}'", cache);
  require(cache != "float16" || dtype != "float32",
          "kv_cache_dtype 'float16' rounds, and dtype 'float32' must not; leave one of them out");
  require(options.quantization.value_or("int8") == "int8",
          "quantization must be 'int8' or unset, got '{}'; FP8 and FP4 checkpoints need none",
          options.quantization.value_or(""));
  require(options.speculative.value_or("ngram") == "ngram", "speculative must be 'ngram' or unset, got '{}'",
          options.speculative.value_or(""));
  const int64_t page = options.kvcache_block_size;
  require(16 <= page && page <= 4096 && std::has_single_bit(static_cast<uint64_t>(page)),
          "kvcache_block_size must be a power of two from 16 to 4096, got {}", page);
  check_count("max_num_seqs", options.max_num_seqs, kLargestCount);
  check_count("max_num_batched_tokens", options.max_num_batched_tokens, kLargestCount);
  require(0 <= options.overrun_tokens && options.overrun_tokens <= kMaxOverrun,
          "overrun_tokens must be from 0 to {}, got {}", kMaxOverrun, options.overrun_tokens);
  if (options.threads) check_count("threads", *options.threads, kMaxThreads);
  check_count("tensor_parallel_size", options.tensor_parallel_size, kMaxRanks);
  require(options.launcher.empty() || options.tensor_parallel_size > 1,
          "launcher starts the ranks of tensor_parallel_size, which is 1");
  for (const std::string& word : options.launcher)
    require(word.find('\0') == std::string::npos, "launcher must not hold a NUL character");
  if (options.max_model_len) check_count("max_model_len", *options.max_model_len, kLargestCount);
  if (options.kv_memory) check_count("kv_memory", *options.kv_memory, kMaxCacheBytes);
  if (options.kv_disk) check_count("kv_disk", *options.kv_disk, kMaxDiskBytes);
  require(!options.kv_disk || options.kv_dir, "kv_disk caps the folder kv_dir, which is not set");
  require(!options.kv_dir ||
              (!options.kv_dir->empty() && options.kv_dir->native().find('\0') == std::string::npos),
          "kv_dir must be the path of a folder");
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

Resources divide_resources(const EngineOptions& options, const Host& host, const WeightSizes& weights,
                           StoredBits bits) {
  const int64_t memory = host.available_memory;
  // A large mixture of experts needs large steps, or each would read all the weights for a few tokens.
  const int64_t scratch = std::max(kStepScratch, std::min(weights.stored_bytes / 128, memory / 8));
  const int64_t common = weights.common_values * bits.weights / 8;
  // A float for each group of channels.
  const int64_t scales = (weights.common_values + weights.expert_values) / (bits.weights == 8 ? 16 : 64);
  const int64_t packed = weights.bytes_if_packed(bits.weights) + scales;
  const int64_t left = memory - scratch - kBuffers - packed;
  const bool fits = left >= memory / 10;
  const Packing if_later = fits || common <= memory / 4 ? Packing::at_first_use : Packing::at_each_use;
  // Weights that stay in their files need most of the memory as file cache.
  return {.threads = options.threads.value_or(std::min(host.threads, kMaxThreads)),
          .packing = fits && weights.coded_bytes == 0 ? Packing::at_load : if_later,
          .bits = bits,
          .weight_memory = packed,
          .weights_fit = fits,
          .spare_memory = fits ? left / 3 * 2 : memory / 4,
          .step_scratch = scratch};
}

std::unique_ptr<Backend> make_backend(const EngineOptions& options, const Resources& resources, int64_t gpu) {
  if (options.device == "cuda")
    return make_cuda_backend({.gpu = static_cast<int>(gpu), .exact = options.dtype == "float32"});
  const std::string instruction_set = chosen_instruction_set();
  if (instruction_set == "reference") return make_reference_backend();
  return make_cpu_backend(
      {.arithmetic = options.dtype == "float32" ? Arithmetic::float32 : Arithmetic::fixed16,
       .threads = resources.threads,
       .instruction_set = instruction_set,
       .packing = resources.packing,
       .weight_bits = std::min(resources.bits.weights, 16),
       .page_bits = std::min(resources.bits.pages, 16)});
}

CacheFormat cache_format(const EngineOptions& options, const ModelSpec& spec) {
  if (options.kv_cache_dtype == "fp8") return CacheFormat::fp8;
  if (options.dtype == "float32") return CacheFormat::float32;
  if (const int bits = stored_bits(options, spec).pages; bits < 16)
    return bits == 8 ? CacheFormat::int8 : CacheFormat::bits12;
  return CacheFormat::bits16;
}

}  // namespace farspan
