#include "farspan/footprint.h"

#include <algorithm>
#include <limits>

#include "cache/disk/entry.h"
#include "checkpoint/config.h"
#include "core/error.h"
#include "core/integers.h"
#include "core/text.h"
#include "models/quantization.h"
#include "ops/exchange.h"
#include "plan/plan.h"
#include "plan/token_times.h"
#include "platform/host_limits.h"

namespace farspan {
namespace {

constexpr int64_t kMaxFootprintContext = std::numeric_limits<int32_t>::max();
constexpr int64_t kSnapshotsOnDisk = 4;

std::vector<TrackFootprint> tracks_by_kind(const CacheLayout& layout, int64_t context) {
  std::vector<TrackFootprint> kinds;
  for (const TrackLayout& track : layout.tracks) {
    const TrackSpec& spec = track.spec;
    auto kind = std::ranges::find_if(kinds, [&](const TrackFootprint& known) {
      return known.name == spec.name && known.tokens_per_row == spec.ratio;
    });
    if (kind == kinds.end()) {
      kind = kinds.insert(
          kind,
          {.name = std::string(spec.name), .tokens_per_row = spec.ratio, .bounded = spec.window.has_value()});
    }
    const int64_t rows = spec.window ? std::min(context, spec.window->unit + spec.window->back)
                                     : ceil_div(context, spec.ratio);
    ++kind->count;
    kind->bytes += ceil_div(rows, track.page_rows) * track.page_bytes;
  }
  for (const auto& [spec, offset] : layout.states) {
    auto kind = std::ranges::find(kinds, spec.name, &TrackFootprint::name);
    if (kind == kinds.end())
      kind = kinds.insert(kind, {.name = std::string(spec.name), .tokens_per_row = 0, .bounded = true});
    ++kind->count;
    kind->bytes += spec.values * size_of(DType::f32);
  }
  return kinds;
}

std::string scheme_name(const PackedFormat& format, const PackedScheme& scheme) {
  using Codes = PackedScheme::Codes;
  if (scheme.codes == Codes::nvfp4) return "NVFP4";
  if (scheme.codes == Codes::mxfp4) return "MXFP4";
  if (scheme.codes == Codes::fp8) return "FP8";
  const char* method = format.layout == Int4Layout::awq    ? "AWQ"
                       : format.layout == Int4Layout::gptq ? "GPTQ"
                                                           : "compressed-tensors";
  return text("{} INT4 {}", method, scheme.group > 0 ? text("in groups of {}", scheme.group) : "by row");
}

// A config does not tell the share of each type.
std::string announced_types(const Config& config) {
  const StoredDTypes dtypes = read_stored_dtypes(config);
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  };
  if (dtypes.linear == DType::e4m3) add("FP8");
  if (dtypes.experts == DType::e2m1x2 && dtypes.packed.schemes.empty()) add("MXFP4");
  for (const PackedScheme& scheme : dtypes.packed.schemes) add(scheme_name(dtypes.packed, scheme));
  return joined(names);
}

// Returns the spec and the types of the weights. Where they are at hand, their headers count as they do in
// loading, since a config may misstate their dtype. The keys of a GGUF file do not state it at all.
std::pair<ModelSpec, std::string> describe(const std::filesystem::path& model, const Config& config,
                                           const LayerRange& layer_range) {
  try {
    const Checkpoint checkpoint(model);
    return {describe_model(config, &checkpoint, layer_range),
            config.is_of_gguf() ? checkpoint.weight_types() : announced_types(config)};
  } catch (const std::exception&) {
    // Some shards may be yet to download. A fault of the config itself is thrown again below.
    if (config.is_of_gguf()) throw;
    return {describe_model(config, nullptr, layer_range), announced_types(config)};
  }
}

// This is an upper bound, since it counts a checksum for each row.
int64_t disk_bytes(const CacheLayout& layout, int64_t context, std::span<const TrackFootprint> kinds) {
  int64_t page_bytes = EntryHeader::bytes_for(1) + layout.page_bytes;
  for (const TrackLayout& track : layout.tracks) page_bytes += track.page_rows * Records::stored_bytes(0);
  int64_t snapshot_bytes = 0;
  for (const TrackFootprint& kind : kinds) snapshot_bytes += kind.bounded ? kind.bytes : 0;
  return (ceil_div(context, kDiskPageTokens) + kExtentPages) * page_bytes + kSnapshotsOnDisk * snapshot_bytes;
}

void add_disk_needs(Footprint& result, const Plan& in_memory, const ModelSpec& spec) {
  const std::vector<CacheFormat> formats = track_formats(spec.tracks, in_memory.formats.cache);
  const CacheLayout layout(in_memory.backend.page_rules(), spec.tracks, formats, kDiskPageTokens, spec.states,
                           in_memory.layout.slot_drafts);
  result.kv_disk_needed = result.tensor_parallel_size * disk_bytes(layout, result.context, result.tracks);

  // A default budget is raised to the minimum. No folder is opened.
  ParsedOptions options = in_memory.options;
  options.kv_dir.emplace();
  options.kv_memory.reset();
  MemoryBudget budget = in_memory.budget;
  budget.default_cache = 0;
  result.min_kv_memory = size_cache(options, budget, spec, layout, in_memory.max_model_len).budget;
}

}  // namespace

Footprint footprint(const std::filesystem::path& model, std::optional<int64_t> context,
                    EngineOptions options) {
  check_options(options);
  options.kv_dir.reset();
  options.kv_disk.reset();
  if (context)
    require(1 <= *context && *context <= kMaxFootprintContext, "context must be from 1 to {}, got {}",
            kMaxFootprintContext, *context);
  const int64_t ranks = options.tensor_parallel_size;
  const Sharding sharding{0, ranks};
  const Config config = Config::load(model, options.hf_overrides);
  const auto [spec, weight_types] = describe(model, config, layer_range_for(options, {.sharding = sharding}));
  config.refuse_stray_overrides();
  Machine machine{.threads = usable_threads(),
                  .available_memory = available_memory() / ranks,
                  .instruction_set = chosen_instruction_set(),
                  .gpu = find_gpu(options)};
  const Plan plan = make_plan(options, spec, machine);
  const CacheLayout& layout = plan.layout;
  const int64_t tokens = context.value_or(plan.max_model_len);

  Footprint result{.model_type = spec.model_type,
                   .max_model_len = plan.max_model_len,
                   .context = tokens,
                   .kv_cache_dtype = std::string(name_of(plan.formats.cache)),
                   .weight_bytes = spec.weights.stored_bytes,
                   .weight_memory = plan.weight_memory,
                   .weights_fit = plan.weights_fit,
                   .tracks = tracks_by_kind(layout, tokens),
                   .kv_bytes_per_token = ceil_div(layout.page_bytes, layout.page_tokens),
                   .cache_budget = plan.cache.budget,
                   .kv_capacity_tokens = plan.cache.page_manager.pages * layout.page_tokens,
                   .kv_memory_needed = plan.kv_memory_for(tokens, spec),
                   .available_memory = machine.available_memory,
                   .tensor_parallel_size = ranks,
                   .weight_types = weight_types,
                   .device = plan.options.on_gpu() ? plan.gpu.device.name : "cpu",
                   .device_reason = plan.device_reason,
                   .n_cpu_moe = plan.options.on_gpu() ? *plan.options.n_cpu_moe : 0,
                   .layers = spec.layers,
                   .gpu_memory = plan.gpu.usable_bytes,
                   .gpu_weight_memory = plan.gpu.weight_bytes,
                   .cache_on_gpu = plan.options.on_gpu() && !plan.options.offloads(),
                   .gpu_shortfall = plan.gpu.shortfall,
                   .model_len = spec.max_positions,
                   .extension = tokens > spec.max_positions ? spec.overrides_for(tokens) : "",
                   .flops_per_token = spec.flops_per_token,
                   .flops_per_key = spec.flops_per_key};
  add_disk_needs(result, plan, spec);
  if (ranks > 1) {
    // Attention and the feed-forward network each end in a sum. The logits go to rank 0.
    const int64_t sums = 2 * spec.layers;
    result.decode_bytes_sent = sums * sum_bytes_sent(1, spec.width, ranks) +
                               sharding.of(spec.vocab_size).size() * int64_t{sizeof(float)};
    result.prefill_bytes_sent =
        sums * sum_bytes_sent(std::min(tokens, options.max_num_batched_tokens), spec.width, ranks);
  }
  for (const TrackFootprint& track : result.tracks) result.cache_bytes += track.bytes;

  // An engine takes no more pages than max_model_len can use, but a longer context is judged by size alone.
  const bool in_budget =
      tokens <= result.kv_capacity_tokens ||
      (result.kv_memory_needed <= result.cache_budget && !(result.cache_on_gpu && options.num_gpu_blocks));
  if (plan.options.on_gpu()) {
    result.cache_fits = in_budget && plan.gpu.shortfall.empty() &&
                        (result.cache_on_gpu || result.kv_memory_needed < plan.gpu.spare_ram);
    result.both_fit = plan.weights_fit && result.cache_fits;
    return result;
  }
  machine.available_memory -= result.kv_memory_needed;
  const bool in_memory = machine.available_memory > 0;
  result.cache_fits = in_budget && in_memory;
  result.both_fit =
      plan.weights_fit && in_memory &&
      (result.kv_memory_needed <= plan.budget.default_cache || make_plan(options, spec, machine).weights_fit);
  return result;
}

std::optional<TokenTimes> estimate_token_times(const std::filesystem::path& model, EngineOptions options) {
  check_options(options);
  if (ParsedOptions(options).on_gpu() || options.tensor_parallel_size > 1) return std::nullopt;
  const Config config = Config::load(model, options.hf_overrides);
  const ModelSpec spec = describe(model, config, {}).first;
  const Machine machine{.threads = usable_threads(),
                        .available_memory = available_memory(),
                        .instruction_set = chosen_instruction_set()};
  return time_tokens(make_plan(options, spec, machine), spec);
}

}  // namespace farspan
