#include "plan/plan.h"

#include <algorithm>
#include <limits>

#include "cache/disk/entry.h"
#include "core/error.h"
#include "core/integers.h"
#include "plan/gpu_memory.h"
#include "platform/host_limits.h"

namespace farspan {
namespace {

constexpr int64_t kMaxContext = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxBytesPerToken = std::numeric_limits<int32_t>::max();
constexpr int64_t kMinStepScratch = 256 * kMebibyte;
constexpr int64_t kBuffers = 128 * kMebibyte;  // RAM set aside for logits and the kernels' own buffers
constexpr int64_t kMaxMemoryReserve = 1024 * kMebibyte;

// A thread has a sampler, with two rows of the vocabulary, and about a mebibyte for the kernels.
int64_t buffer_bytes(int threads, int64_t vocab_size) {
  constexpr int kCoveredThreads = 8;  // kBuffers has room for so many
  const int64_t of_thread = 2 * vocab_size * int64_t{sizeof(float)} + kMebibyte;
  return kBuffers + std::max(threads - kCoveredThreads, 0) * of_thread;
}

int64_t context_length(const ParsedOptions& options, const ModelSpec& spec) {
  const int64_t length = options.max_model_len.value_or(std::min(spec.max_positions, kMaxContext));
  if (length > spec.max_positions) {
    refuse("max_model_len is {}, but the model's length is {}; extend it with hf_overrides={}", length,
           spec.max_positions, spec.overrides_for(length));
  }
  return length;
}

HeldFormats choose_formats(const ParsedOptions& options, const ModelSpec& spec, BackendPlan::Kind backend) {
  const CacheDtype cache = options.kv_cache_dtype;
  const bool packable = std::ranges::any_of(spec.tracks, &TrackSpec::is_packable);
  require(packable || spec.tracks.empty() || cache != CacheDtype::int8,
          "kv_cache_dtype 'int8' is for keys and values by head, which {} has not; use 'fp8'",
          spec.model_type);
  HeldFormats formats{.activations = Activations::bits16};
  if (options.dtype == ModelDtype::float32) {
    formats = {WeightFormat::float32, CacheFormat::float32, Activations::bits16};
  } else if (backend == BackendPlan::Kind::cpu) {
    if (options.dtype == ModelDtype::bfloat16) formats = {WeightFormat::bits12, CacheFormat::bits12};
    // Where a near tie between experts falls the other way, the error is large, and 12 bits make that too
    // likely.
    if (options.dtype == ModelDtype::automatic && !spec.has_experts) {
      // Twelve bits hold most values of bfloat16 exactly, but none of a finer format.
      const bool is_bf16 = 2 * spec.weights.bf16_values > spec.weights.common_values;
      // A recurrent state magnifies the rounding of the weights that feed it.
      formats = {is_bf16 && spec.states.empty() ? WeightFormat::bits12 : WeightFormat::bits16,
                 CacheFormat::bits12};
    }
    formats.activations =
        options.dtype == ModelDtype::automatic ? Activations::by_block_type : Activations::bits16;
    if (options.quantization == Quantization::int8) {
      formats.weights = WeightFormat::int8;
      formats.activations = Activations::bits8;
    }
    // Beside activations in 8 bits, the error of 12 is lost.
    if (options.dtype == ModelDtype::automatic && spec.weights.coarse_block_values > 0)
      formats.cache = CacheFormat::bits12;
    if (!packable || cache == CacheDtype::float16) formats.cache = CacheFormat::bits16;
    if (cache == CacheDtype::int8) formats.cache = CacheFormat::int8;
  }
  if (cache == CacheDtype::fp8) formats.cache = CacheFormat::fp8;
  return formats;
}

bool multiplies_blocks_by_bytes(const HeldFormats& formats, const WeightSizes& weights) {
  if (formats.activations == Activations::by_block_type) return weights.coarse_block_values > 0;
  return formats.activations == Activations::bits8 && weights.block_values > 0;
}

std::string coarsest_rounding(const HeldFormats& formats, const WeightSizes& weights) {
  if (multiplies_blocks_by_bytes(formats, weights) && formats.cache != CacheFormat::fp8)
    return std::string(name_of(WeightFormat::int8));
  const bool in_weights = formats.weights == WeightFormat::int8 ? formats.cache != CacheFormat::fp8
                                                                : formats.weights == WeightFormat::bits12 &&
                                                                      formats.cache == CacheFormat::bits16;
  return std::string(in_weights ? name_of(formats.weights) : name_of(formats.cache));
}

// Divides the host's memory among the weights, a step's activations and the KV cache.
MemoryBudget place_in_ram(Plan& plan, BackendPlan& backend, WeightFormat format, const WeightSizes& weights,
                          int64_t vocab_size, int64_t memory) {
  // A large mixture of experts needs large steps, or each would read all the weights for a few tokens.
  const int64_t scratch = std::max(kMinStepScratch, std::min(weights.stored_bytes / 128, memory / 8));
  plan.weight_memory =
      weights.bytes_in(format) + scale_bytes(format, weights.common_values + weights.expert_values);
  const int64_t left = memory - scratch - buffer_bytes(backend.threads, vocab_size) - plan.weight_memory;
  plan.weights_fit = left >= memory / 10;

  const bool common_fit = plan.weights_fit || code_bytes(format, weights.common_values) <= memory / 4;
  const Packing if_later = common_fit ? Packing::at_first_use : Packing::at_each_use;
  // Packing FP8 at load would read every expert. Blocks stay in their files all the same.
  backend.packing =
      plan.weights_fit && weights.coded_bytes == weights.block_bytes ? Packing::at_load : if_later;
  // Weights that stay in their files need most of the memory as file cache.
  return {.default_cache = plan.weights_fit ? left / 3 * 2 : memory / 4, .step_scratch = scratch};
}

// The experts in RAM are held and multiplied as they are without a GPU.
void place_experts(Plan& plan, const ModelSpec& spec, const Machine& machine) {
  GpuPlan& gpu = plan.gpu;
  gpu.spare_ram = machine.available_memory;
  if (!plan.options.has_experts_in_ram()) return;
  gpu.expert_backend = plan_host_backend(plan.options, machine);
  const HeldFormats formats = choose_formats(plan.options, spec, gpu.expert_backend.kind);
  gpu.expert_formats = {formats.weights, formats.activations};
  plan.precision =
      coarsest_rounding({formats.weights, plan.formats.cache, formats.activations}, spec.weights);

  WeightSizes in_ram;
  const std::span experts = spec.weights.experts;
  for (const ExpertSizes& layer : experts.first(std::min(*plan.options.n_cpu_moe, std::ssize(experts)))) {
    in_ram.coded_bytes += layer.coded_bytes;
    in_ram.block_bytes += layer.block_bytes;
    in_ram.expert_values += layer.expert_values;
  }
  place_in_ram(plan, gpu.expert_backend, formats.weights, in_ram, spec.vocab_size, machine.available_memory);
  gpu.spare_ram = plan.weights_fit ? gpu.spare_ram - plan.weight_memory : gpu.spare_ram / 2;
}

std::string host_name(const BackendPlan& backend) {
  return backend.kind == BackendPlan::Kind::reference ? "reference" : rounding_of(backend.instruction_set);
}

std::string processor_name(const Plan& plan) {
  if (!plan.options.on_gpu()) return host_name(plan.backend);
  if (!plan.options.has_experts_in_ram()) return plan.gpu.device.name;
  return text("{}, n_cpu_moe {} on {}", plan.gpu.device.name, *plan.options.n_cpu_moe,
              host_name(plan.gpu.expert_backend));
}

}  // namespace

LayerRange layer_range_for(const ParsedOptions& options, LayerRange layer_range) {
  layer_range.draft_head = layer_range.head && options.speculative == Speculation::mtp;
  return layer_range;
}

Plan make_plan(const ParsedOptions& options, const ModelSpec& spec, const Machine& machine) {
  require(!options.on_gpu() || spec.states.empty(),
          "{} does not run with device 'cuda', which has no kernels for linear attention; use device 'cpu'",
          spec.model_type);
  BackendPlan backend = plan_host_backend(options, machine);
  if (options.on_gpu()) backend.kind = BackendPlan::Kind::cuda;
  const HeldFormats formats = choose_formats(options, spec, backend.kind);
  Plan plan{
      .options = options,
      .max_model_len = context_length(options, spec),
      .backend = backend,
      .formats = formats,
      .precision = coarsest_rounding(formats, spec.weights),
      .layout = CacheLayout(backend.page_rules(), spec.tracks, track_formats(spec.tracks, formats.cache),
                            options.kv_dir ? kDiskPageTokens : options.kvcache_block_size, spec.states,
                            options.speculative != Speculation::none ? kMaxProposedDrafts : 0),
      // An offloaded step waits for its transfers, not for its launches.
      .uses_graphs = options.on_gpu() && !options.offloads() && !options.enforce_eager,
      .device_reason = machine.gpu.obstacle};
  require(plan.layout.page_bytes / plan.layout.page_tokens <= kMaxBytesPerToken,
          "the config implies a KV cache of over {} bytes a token", kMaxBytesPerToken);
  if (options.on_gpu()) {
    place_on_gpu(plan, spec, machine.gpu.info);
    place_experts(plan, spec, machine);
    plan.set_budget(gpu_budget(plan, spec, plan.gpu.weight_bytes), spec);
  } else {
    plan.set_budget(place_in_ram(plan, plan.backend, formats.weights, spec.weights, spec.vocab_size,
                                 machine.available_memory),
                    spec);
  }
  plan.processor = processor_name(plan);
  return plan;
}

// The windows take more of a larger budget, so it is raised until what they leave is enough.
int64_t Plan::kv_memory_for(int64_t context, const ModelSpec& spec) const {
  const int64_t paged = ceil_div(context, layout.page_tokens) * layout.page_bytes;
  ParsedOptions trial = options;
  trial.kv_dir.reset();
  trial.kv_memory = 0;
  for (int64_t needed = std::max<int64_t>(paged, 1); *trial.kv_memory < needed;) {
    trial.kv_memory = round_up(needed, kMebibyte);
    needed =
        paged + layout.bounded_bytes(size_cache(trial, budget, spec, layout, max_model_len).page_manager);
  }
  return *trial.kv_memory;
}

void Plan::set_budget(const MemoryBudget& new_budget, const ModelSpec& spec) {
  budget = new_budget;
  cache = size_cache(options, budget, spec, layout, max_model_len);
  scheduler = size_scheduler(options, cache, spec, backend.threads);
  // A lone engine leaves the machine half as much as its cache may take, and so never reaches this reserve. A
  // GPU's cache takes all of its memory at once, pinned or not.
  if (!options.kv_memory && !options.on_gpu()) memory_reserve = std::min(cache.budget / 4, kMaxMemoryReserve);
}

}  // namespace farspan
