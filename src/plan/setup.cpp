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

constexpr int64_t kStepScratch = int64_t{256} << 20;
constexpr int64_t kBuffers = int64_t{128} << 20;  // logits, and what the kernels keep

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
  return {.threads = options.threads.value_or(std::min(host.threads, kMaxEngineThreads)),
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
