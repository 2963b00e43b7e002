#include "models/indexer.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "models/decoder_config.h"

namespace farspan {

IndexerShape IndexerShape::read(const Config& config, int64_t rope_width) {
  expect_setting(config["index_topk_freq"], 1);
  for (const Json& type : config["indexer_types"].items()) choice_of(type, {"full"});
  if (config["index_topk_pattern"])
    config["index_topk_pattern"].refuse_because("layers that share an indexer's choice are not supported");
  const int64_t width = config.size("index_head_dim");
  if (width < rope_width || width % 2 != 0)
    config["index_head_dim"].refuse_as_not(text("even, and at least RoPE's {} channels", rope_width));
  return {config.size("index_n_heads"), width, config.size("index_topk")};
}

Vector index_key_balance(const Weights& weights, Vector key_sizes, const Linear& queries,
                         std::span<const float> input_sizes, const RotatedChannels& rotated) {
  const Linear sample{
      queries.weight.rows(0, std::min(queries.weight.outputs(), kSampledHeads * rotated.width))};
  return cache_balance(sizes_by_pair(std::move(key_sizes), rotated),
                       sizes_by_pair(weights.output_sizes({sample}, input_sizes), rotated), rotated.width);
}

// The rotation changes no product. It spreads an outlier over all channels before they are rounded.
void append_index_keys(const Pass& pass, const TrackHandle& track, const Tensor& keys) {
  if (track.is_coded()) pass.ops.hadamard(keys);
  track.append(keys);
}

Tensor choose_keys(const Pass& pass, const TrackHandle& track, const Tensor& queries, const Tensor& keys,
                   const Tensor& weights, int64_t top_k) {
  const TrackSpec& spec = track.spec();
  pass.tap({"index_q"}, queries);
  pass.tap({.name = "index_k", .ratio = spec.ratio}, keys);
  for (const Tensor& x : {queries, keys, weights}) pass.check_finite(x);
  if (track.is_coded()) {
    pass.ops.hadamard(queries);
    pass.ops.round_as(queries, spec.coding);
  }
  append_index_keys(pass, track, keys);
  const Tensor chosen = track.best_rows(queries, weights, top_k);
  pass.tap({.name = "topk", .index_ratio = spec.ratio}, chosen);
  return chosen;
}

}  // namespace farspan
