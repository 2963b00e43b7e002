#pragma once

// The online softmax, between the two products of attention.

constexpr int kWeightChunk = 2 * kLanes;  // keys in a vector of pairs

FARSPAN_INLINE KeyRange widened(KeyRange range, int unit) {
  return {range.begin / unit * unit, (range.end + unit - 1) / unit * unit};
}

// Sets the keys that lie outside `range`, but in its chunks, to `hidden`.
FARSPAN_INLINE void hide_outside(KeyRange range, float* by_key, float hidden) {
  const KeyRange span = widened(range, kWeightChunk);
  if (span.begin == range.begin && span.end == range.end) return;
  for (const int key : {span.begin, span.begin + kLanes, span.end - kWeightChunk, span.end - kLanes}) {
    const Ints keys = counting(kLaneIndices) + key;
    store(by_key + key, ((keys >= range.begin) & (keys < range.end)) ? load(by_key + key) : splat(hidden));
  }
}

// Turns the scores of one row into weights.
template <int kDegree>
struct Weigher {
  Floats max;
  float query_scale;
  Floats min_exponent = in_register(splat(kMinExponent));  // With a constant, GCC compares and blends.
  Floats sum{};
  Floats weight_sum{};
  Ints weight_peak{};  // Weights are not negative, so they compare as integers.

  template <int kVectors>
  FARSPAN_INLINE void weigh(float* scores, const float* value_scales) {
    Floats probabilities[kVectors];
    FARSPAN_UNROLL
    for (int v = 0; v < kVectors; ++v)
      probabilities[v] = larger(min_exponent, (load(scores + v * kLanes) - max) * query_scale);
    raise_two<kDegree>(probabilities);
    FARSPAN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats weight = probabilities[v] * load(value_scales + v * kLanes);
      store(scores + v * kLanes, weight);
      sum += probabilities[v];
      weight_sum += weight;
      weight_peak = larger(weight_peak, Ints(weight));
    }
  }
};

// Hides the keys that a row does not see, and finds its largest score.
template <class A>
FARSPAN_INLINE void find_max(RowBlock<A>& row_block, int64_t row) {
  const KeyRange range = row_block.tile.ranges[row_block.first + row];
  if (range.begin >= range.end) return;
  const KeyRange span = widened(range, kWeightChunk);
  float* scores = row_block.scores[row];
  hide_outside(range, scores, -kInfinity);
  Floats even = splat(-kInfinity);
  Floats odd = even;
#pragma GCC unroll 2
  for (int key = span.begin; key < span.end; key += kWeightChunk) {
    even = larger(even, load(scores + key));
    odd = larger(odd, load(scores + key + kLanes));
  }
  row_block.max[row] = max_lanes(larger(even, odd))[0];
}

template <class A, class Ahead>
FARSPAN_INLINE void exponentiate_row(RowBlock<A>& row_block, int64_t row, const float* value_scales,
                                     Ahead& prefetcher) {
  const KeyRange range = row_block.tile.ranges[row_block.first + row];
  if (range.begin >= range.end) return;
  const KeyRange span = widened(range, kWeightChunk);
  float* scores = row_block.scores[row];
  alignas(kLineBytes) float seen_scales[kTileKeys];
  if (span.begin != range.begin || span.end != range.end) {
    std::memcpy(seen_scales, value_scales, sizeof seen_scales);
    hide_outside(range, seen_scales, 0);
    value_scales = seen_scales;
  }

  const float query_scale = row_block.tile.query_scales[row_block.first + row];
  Weigher<A::kExpDegree> weigher{splat(row_block.max[row]), query_scale};
  int key = span.begin;
  for (; key + 2 * kWeightChunk <= span.end; key += 2 * kWeightChunk) {
    FARSPAN_UNROLL
    for (int i = 0; i < 2 * kWeightChunk / row_block.kKeysPerLine; ++i)
      prefetcher.template advance<1, true>();
    weigher.template weigh<4>(scores + key, value_scales + key);
  }
  if (key < span.end) weigher.template weigh<2>(scores + key, value_scales + key);
  row_block.max[row] *= query_scale;
  row_block.sum[row] = sum_lanes(weigher.sum)[0];
  if constexpr (A::kDepth == 2) {
    row_block.weight_sum[row] = sum_lanes(weigher.weight_sum)[0];
    row_block.weight_peak[row] = Floats(max_lanes(weigher.weight_peak))[0];
  }
}

// Joins the tile's softmax to the running one, and chooses the scale of its weights, for kLanes rows at once.
template <class A>
FARSPAN_INLINE void join_rows(RowBlock<A>& row_block, int64_t row) {
  float* running_max = row_block.tile.state.max + row_block.first + row;
  float* running_sum = row_block.tile.state.sum + row_block.first + row;
  const Floats sum = load(row_block.sum + row);
  const Ints idle = sum == 0;
  const Floats max = idle ? load(running_max) : larger(load(running_max), load(row_block.max + row));
  const Floats kept = idle ? splat(1) : decay(load(running_max) - max);
  const Floats added = idle ? Floats{} : decay(load(row_block.max + row) - max);
  store(running_max, max);
  store(running_sum, fused(sum, added, load(running_sum) * kept));

  if constexpr (A::kDepth == 2) {
    // The largest weight becomes a whole number, so equal weights are exact.
    const Floats peak = load(row_block.weight_peak + row);
    const Floats room =
        smaller(splat(A::kPeak), peak / load(row_block.weight_sum + row) * row_block.probability_sum);
    const Floats top = (room - 0.5F + kRounder) - kRounder;
    store(row_block.inverse_scale + row, top / peak);
    store(row_block.unit + row, idle ? Floats{} : peak / top);
  }
  store(row_block.kept + row, kept);
  store(row_block.added + row, added);
}

template <class E, class A>
FARSPAN_INLINE void round_weights(RowBlock<A>& row_block, int64_t row) {
  const KeyRange range = row_block.tile.ranges[row_block.first + row];
  const KeyRange span = range.begin < range.end ? widened(range, kWeightChunk) : KeyRange{};
  const KeyRange read = widened(row_block.keys, kBlockRows);
  if (span.begin > read.begin || span.end < read.end) {
    std::memset(row_block.weights[row], 0, sizeof row_block.weights[row]);
  }
  const float* weights = row_block.scores[row];
  if constexpr (kRounds<A>) {
    const Floats inverse_scale = splat(row_block.inverse_scale[row]);
    OwnProducts own;
    for (int key = span.begin; key < span.end; key += kWeightChunk) {
      const Ints words = low_halves(A::round(load(weights + key), inverse_scale),
                                    A::round(load(weights + key + kLanes), inverse_scale));
      store(row_block.weights[row] + key / 2, words);
      if constexpr (kCrosses<E>) own.add(words);
    }
    if constexpr (kCrosses<E>) own.store_at(row_block.weights[row] + read.end / 2);
  } else {
    std::memcpy(row_block.weights[row] + span.begin, weights + span.begin,
                (span.end - span.begin) * sizeof(float));
  }
}

// Lane i of the result is the larger of two sums: of the even lanes of rows[i], and of its odd lanes. A NaN
// in either gives NaN.
template <int kChunk = kLanes / 2>
FARSPAN_INLINE Ints larger_half_sums(Floats (&rows)[kLanes]) {
  if constexpr (kChunk == 1) {
    return larger(Ints(magnitude(weave<1, 0>(rows[0], rows[1], kLaneIndices))),
                  Ints(magnitude(weave<1, 1>(rows[0], rows[1], kLaneIndices))));
  } else {
    FARSPAN_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      rows[i] = weave<kChunk, 0>(rows[i], rows[i + kChunk], kLaneIndices) +
                weave<kChunk, 1>(rows[i], rows[i + kChunk], kLaneIndices);
    }
    return larger_half_sums<kChunk / 2>(rows);
  }
}

// Packs the low bytes of 4 * kLanes keys as kByteValueGeometry orders them.
FARSPAN_INLINE Ints words_of_bytes(const Ints (&keys)[4]) {
  Ints pairs[2];  // of keys that are 8 apart
  FARSPAN_UNROLL
  for (int i = 0; i < 2; ++i) {
    if constexpr (kLanes == 4) {
      pairs[i] = keys[i] | keys[i + 2] << 8;
    } else if constexpr (kLanes == 8) {
      pairs[i] = keys[2 * i] | keys[2 * i + 1] << 8;
    } else {
      pairs[i] = weave<kLanes / 2, 0>(keys[2 * i], keys[2 * i + 1], kLaneIndices) |
                 weave<kLanes / 2, 1>(keys[2 * i], keys[2 * i + 1], kLaneIndices) << 8;
    }
  }
  return low_halves(pairs[0], pairs[1]);
}

template <class E>
FARSPAN_INLINE void round_weights(RowBlock<ByteValues>& row_block, int64_t row) {
  constexpr float kMinBound = 0x1p-118F;  // below any weight of a key that is seen
  const KeyRange range = row_block.tile.ranges[row_block.first + row];
  const KeyRange span = range.begin < range.end ? widened(range, kWeightChunk) : KeyRange{};
  float* weights = row_block.scores[row];
  if (span.end - span.begin < kTileKeys) {
    std::fill(weights, weights + span.begin, 0.0F);
    std::fill(weights + span.end, weights + kTileKeys, 0.0F);
  }

  float inverse_scales[kTileBlocks];
  FARSPAN_UNROLL
  for (int first = 0; first < kTileBlocks; first += kLanes) {
    Floats sums[kLanes];
    FARSPAN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const float* block = weights + (first + i) * kBlockRows;
      sums[i] = load(block);
      FARSPAN_UNROLL
      for (int key = kLanes; key < kBlockRows; key += kLanes) sums[i] += load(block + key);
    }
    const Ints by_block = larger_half_sums(sums);
    const auto bound = Floats(larger(by_block, swap_lanes<1>(by_block, kLaneIndices)));
    store(inverse_scales + first, ByteValues::kHalfSum / larger(splat(kMinBound), bound));
    store(row_block.block_units[row] + first, bound * (1 / ByteValues::kHalfSum));
  }
  FARSPAN_UNROLL
  for (int key = 0; key < kTileKeys; key += 4 * kLanes) {
    Ints rounded[4];
    FARSPAN_UNROLL
    for (int v = 0; v < 4; ++v) {
      const int at = key + v * kLanes;
      rounded[v] =
          ByteValues::round(load(weights + at), splat(inverse_scales[at / ByteValues::kScaleKeys * 2]));
    }
    store(row_block.weights[row] + key / 4, words_of_bytes(rounded));
  }
}

// Turns scores into weights. Each `group` of rows has scales of its own.
template <class E = Fixed16, class A, class Ahead = NoPrefetcher>
__attribute__((noinline)) void weigh_keys(RowBlock<A>& row_block, const float (*value_scales)[kTileKeys],
                                          int64_t group, Ahead prefetcher = {}) {
  for (int64_t row = 0; row < row_block.rows; row += kLanes) {
    for (float* statistic : {row_block.max, row_block.sum, row_block.weight_sum, row_block.weight_peak})
      store(statistic + row, Floats{});
    const int64_t end = std::min(row + kLanes, row_block.rows);
    for (int64_t r = row; r < end; ++r) find_max(row_block, r);
    for (int64_t r = row; r < end; ++r)
      exponentiate_row(row_block, r, value_scales[r < group ? 0 : r / group], prefetcher);
    join_rows(row_block, row);
    for (int64_t r = row; r < end; ++r) round_weights<E>(row_block, r);
  }
}

inline void fold(const SoftmaxRow& into, const SoftmaxRow& later, int64_t width) {
  if (*later.sum == 0) return;
  if (*into.sum == 0) {
    *into.max = *later.max;
    *into.sum = *later.sum;
    std::memcpy(into.values, later.values, width * sizeof(float));
    return;
  }
  const Floats max = larger(splat(*into.max), splat(*later.max));
  const Floats kept = decay(*into.max - max);
  const Floats added = decay(*later.max - max);
  *into.max = max[0];
  *into.sum = fused(splat(*later.sum), added, *into.sum * kept)[0];
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats values =
        fused(load_within(later.values, i, width), added, load_within(into.values, i, width) * kept);
    store_within(into.values, i, width, values);
  }
}
