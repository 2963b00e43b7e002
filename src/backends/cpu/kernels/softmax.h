#pragma once

// The online softmax, between the two products of attention.

// Hides the keys of one vector that lie outside `range`.
FARSPAN_INLINE void hide_outside(KeyRange range, int key, float* scores, float* value_steps) {
  const Ints keys = counting(kLaneIndices) + key;
  const Ints seen = (keys >= range.begin) & (keys < range.end);
  store(scores + key, seen ? load(scores + key) : splat(-kInfinity));
  store(value_steps + key, seen ? load(value_steps + key) : Floats{});
}

constexpr int kWeightRun = 2 * kLanes;  // keys in a vector of pairs

FARSPAN_INLINE KeyRange widened(KeyRange range, int unit) {
  return {range.begin / unit * unit, (range.end + unit - 1) / unit * unit};
}

// Turns the scores of one row into weights.
template <int kDegree>
struct Weigher {
  Floats max;
  float query_step;
  Floats sum{};
  Floats weight_sum{};
  Floats weight_peak{};

  template <int kVectors>
  FARSPAN_INLINE void weigh(float* scores, const float* value_steps) {
    Floats probabilities[kVectors];
    FARSPAN_UNROLL
    for (int v = 0; v < kVectors; ++v)
      probabilities[v] = larger(splat(kMinExponent), (load(scores + v * kLanes) - max) * query_step);
    raise_two<kDegree>(probabilities);
    FARSPAN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats weight = probabilities[v] * load(value_steps + v * kLanes);
      store(scores + v * kLanes, weight);
      sum += probabilities[v];
      weight_sum += weight;
      weight_peak = larger(weight_peak, weight);
    }
  }
};

template <class A>
FARSPAN_INLINE void exponentiate_row(RowBlock<A>& band, int64_t row, const float* value_steps) {
  const KeyRange range = band.tile.ranges[band.first + row];
  if (range.begin >= range.end) return;
  const KeyRange span = widened(range, kWeightRun);
  float* scores = band.scores[row];
  alignas(kLineBytes) float seen_steps[kTileKeys];
  if (span.begin != range.begin || span.end != range.end) {
    std::memcpy(seen_steps, value_steps, sizeof seen_steps);
    for (const int key : {span.begin, span.begin + kLanes, span.end - kWeightRun, span.end - kLanes}) {
      hide_outside(range, key, scores, seen_steps);
    }
    value_steps = seen_steps;
  }

  Floats even = splat(-kInfinity);
  Floats odd = even;
  for (int key = span.begin; key < span.end; key += kWeightRun) {
    even = larger(even, load(scores + key));
    odd = larger(odd, load(scores + key + kLanes));
  }
  const Floats max = max_lanes(larger(even, odd));
  const float query_step = band.tile.query_steps[band.first + row];

  Weigher<A::kExpDegree> weigher{max, query_step};
  int key = span.begin;
  for (; key + 2 * kWeightRun <= span.end; key += 2 * kWeightRun)
    weigher.template weigh<4>(scores + key, value_steps + key);
  if (key < span.end) weigher.template weigh<2>(scores + key, value_steps + key);
  band.max[row] = max[0] * query_step;
  band.sum[row] = sum_lanes(weigher.sum)[0];
  if constexpr (kRounds<A>) {
    band.weight_sum[row] = sum_lanes(weigher.weight_sum)[0];
    band.weight_peak[row] = max_lanes(weigher.weight_peak)[0];
  }
}

// Joins the tile's softmax to the running one, and chooses the step of its weights, for kLanes rows at once.
template <class A>
FARSPAN_INLINE void join_rows(RowBlock<A>& band, int64_t row) {
  float* running_max = band.tile.state.max + band.first + row;
  float* running_sum = band.tile.state.sum + band.first + row;
  const Floats sum = load(band.sum + row);
  const Ints idle = sum == 0;
  const Floats max = idle ? load(running_max) : larger(load(running_max), load(band.max + row));
  const Floats kept = idle ? splat(1) : decay(load(running_max) - max);
  Floats added = idle ? Floats{} : decay(load(band.max + row) - max);
  store(running_max, max);
  store(running_sum, fused(sum, added, load(running_sum) * kept));

  if constexpr (kRounds<A>) {
    // The largest weight becomes a whole number, so equal weights are exact.
    const Floats peak = load(band.weight_peak + row);
    const Floats room = smaller(splat(A::kPeak), peak / load(band.weight_sum + row) * band.probability_sum);
    const Floats top = (room - 0.5F + kRounder) - kRounder;
    store(band.per_step + row, top / peak);
    added = idle ? Floats{} : added * (peak / top);
  }
  store(band.kept + row, kept);
  store(band.added + row, added);
}

template <class E, class A>
FARSPAN_INLINE void round_weights(RowBlock<A>& band, int64_t row) {
  const KeyRange range = band.tile.ranges[band.first + row];
  const KeyRange span = range.begin < range.end ? widened(range, kWeightRun) : KeyRange{};
  const KeyRange read = widened(band.keys, kBlockRows);
  if (span.begin > read.begin || span.end < read.end) {
    std::memset(band.weights[row], 0, sizeof band.weights[row]);
  }
  const float* weights = band.scores[row];
  if constexpr (kRounds<A>) {
    const Floats per_step = splat(band.per_step[row]);
    OwnProducts own;
    for (int key = span.begin; key < span.end; key += kWeightRun) {
      const Ints words = low_halves(A::round(load(weights + key), per_step),
                                    A::round(load(weights + key + kLanes), per_step));
      store(band.weights[row] + key / 2, words);
      if constexpr (kCrosses<E>) own.add(words);
    }
    if constexpr (kCrosses<E>) own.store_at(band.weights[row] + read.end / 2);
  } else {
    std::memcpy(band.weights[row] + span.begin, weights + span.begin,
                (span.end - span.begin) * sizeof(float));
  }
}

// From scores to weights. Each `group` of rows has steps of its own.
template <class E = Fixed16, class A>
void weigh_keys(RowBlock<A>& band, const float (*value_steps)[kTileKeys], int64_t group) {
  for (int64_t row = 0; row < band.rows; row += kLanes) {
    for (float* statistic : {band.max, band.sum, band.weight_sum, band.weight_peak})
      store(statistic + row, Floats{});
    const int64_t end = std::min(row + kLanes, band.rows);
    for (int64_t r = row; r < end; ++r) exponentiate_row(band, r, value_steps[r < group ? 0 : r / group]);
    join_rows(band, row);
    for (int64_t r = row; r < end; ++r) round_weights<E>(band, r);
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
