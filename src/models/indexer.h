#pragma once

// What the indexers of DeepSeek-V3.2 and V4 have in common.

#include <cstdint>

#include "checkpoint/config.h"
#include "models/model.h"
#include "ops/balance.h"

namespace farspan {

struct IndexerShape {
  // The last or first `rope_width` channels of a head are rotated.
  static IndexerShape read(const Config& config, int64_t rope_width);

  int64_t heads = 0;
  int64_t width = 0;
  int64_t top_k = 0;
};

// The balance of index keys [Di], from their sizes and from the projection [Hi * Di, R] of the queries, whose
// inputs have the given sizes.
Vector index_key_balance(const Weights& weights, Vector key_sizes, const Linear& queries,
                         std::span<const float> input_sizes, const RotatedChannels& rotated);

// Appends keys [T, Di] to the track. It may overwrite them.
void append_index_keys(const Pass& pass, const TrackHandle& track, const Tensor& keys);

// Appends the keys, and returns the rows [T, top_k] with the largest sum over heads of
// weights [T, Hi] * relu(queries [T, Hi, Di] . key). The papers' positive factor on the weights changes no
// choice, and is left out.
Tensor choose_keys(const Pass& pass, const TrackHandle& track, const Tensor& queries, const Tensor& keys,
                   const Tensor& weights, int64_t top_k);

}  // namespace farspan
