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

HeldFormats choose_formats(const EngineOptions& options, const ModelSpec& spec) {
  const std::string& cache = options.kv_cache_dtype;
  const bool packable = std::ranges::any_of(spec.tracks, &TrackSpec::is_packable);
  require(packable || cache != "int8",
          "kv_cache_dtype 'int8' is for keys and values by head, which {} has not; use 'fp8'",
          spec.model_type);
  HeldFormats formats;
  if (options.dtype == "float32") {
    formats = {WeightFormat::float32, CacheFormat::float32};
  } else if (options.device != "cuda" && chosen_instruction_set() != "reference") {
    if (options.dtype == "bfloat16") formats = {WeightFormat::bits12, CacheFormat::bits12};
    // Where a near tie between experts falls the other way, the error is large, and 12 bits make that too
    // likely.
    if (options.dtype == "auto" && !spec.has_experts) {
      // They hold most values of bfloat16 exactly, but none of a finer format.
      const bool is_bf16 = 2 * spec.weights.bf16_values > spec.weights.common_values;
      formats = {is_bf16 ? WeightFormat::bits12 : WeightFormat::bits16, CacheFormat::bits12};
    }
    if (!packable || cache == "float16") formats.cache = CacheFormat::bits16;
    if (options.quantization) formats.weights = WeightFormat::int8;
    if (cache == "int8") formats.cache = CacheFormat::int8;
  }
  if (cache == "fp8") formats.cache = CacheFormat::fp8;
  return formats;
}

Resources divide_resources(const EngineOptions& options, const Host& host, const WeightSizes& weights,
                           HeldFormats formats) {
  const int64_t memory = host.available_memory;
  // A large mixture of experts needs large steps, or each would read all the weights for a few tokens.
  const int64_t scratch = std::max(kStepScratch, std::min(weights.stored_bytes / 128, memory / 8));
  const int64_t common = code_bytes(formats.weights, weights.common_values);
  const int64_t scales = scale_bytes(formats.weights, weights.common_values + weights.expert_values);
  const int64_t packed = weights.bytes_in(formats.weights) + scales;
  const int64_t left = memory - scratch - kBuffers - packed;
  const bool fits = left >= memory / 10;
  const Packing if_later = fits || common <= memory / 4 ? Packing::at_first_use : Packing::at_each_use;
  // Weights that stay in their files need most of the memory as file cache.
  return {.threads = options.threads.value_or(std::min(host.threads, kMaxEngineThreads)),
          .packing = fits && weights.coded_bytes == 0 ? Packing::at_load : if_later,
          .formats = formats,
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
       .packing = resources.packing});
}

PageRules page_rules(const EngineOptions& options) {
  if (options.device == "cuda") return cuda_page_rules();
  return chosen_instruction_set() == "reference" ? reference_page_rules() : cpu_page_rules();
}

}  // namespace farspan
