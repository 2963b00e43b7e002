#include "farspan/footprint.h"

#include <algorithm>
#include <limits>

#include "checkpoint/config.h"
#include "core/error.h"
#include "core/numbers.h"
#include "engine/host_limits.h"
#include "engine/setup.h"

namespace farspan {
namespace {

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
  return kinds;
}

}  // namespace

Footprint footprint(const std::filesystem::path& folder, int64_t context, const EngineOptions& options) {
  check_options(options);
  constexpr int64_t kLongest = std::numeric_limits<int32_t>::max();
  require(1 <= context && context <= kLongest, "context must be from 1 to {}, got {}", kLongest, context);
  const ModelSpec spec = describe_model(Config::load(folder, options.hf_overrides), nullptr);
  const Host host{.threads = 1, .available_memory = available_memory()};
  const Resources resources = divide_resources(options, host, spec.weights);
  const CacheFormat format = cache_format(options, spec);
  const CacheLayout layout(*make_backend(options, resources), spec.tracks, format,
                           options.kvcache_block_size);
  require(layout.page_bytes / layout.page_tokens <= kLongest,
          "the config implies a cache of over {} bytes a token", kLongest);

  Footprint result{.model_type = spec.model_type,
                   .max_model_len = spec.max_positions,
                   .kv_cache_dtype = std::string(name_of(format)),
                   .weight_bytes = spec.weights.stored_bytes,
                   .weights_fit = resources.weights_fit,
                   .tracks = tracks_by_kind(layout, context),
                   .kv_bytes_per_token = ceil_div(layout.page_bytes, layout.page_tokens),
                   .cache_budget = options.kv_memory.value_or(resources.spare_memory),
                   .available_memory = host.available_memory};
  for (const TrackFootprint& track : result.tracks) result.cache_bytes += track.bytes;
  const LedgerOptions size = size_cache(options, resources, spec, layout);
  result.cache_fits = (result.cache_budget - layout.window_bytes(size)) >=
                      ceil_div(context, layout.page_tokens) * layout.page_bytes;
  return result;
}

}  // namespace farspan
