#pragma once

// The arithmetic that the kernels on tensor cores share, which is why they give the same bits. All is in the
// fragments of mma(): a lane has parts of two rows, r = 0 and 1, and of each 8 columns two.

#include "backends/cuda/attention/softmax_merge.h"
#include "backends/cuda/device/half_range.h"

namespace farspan::cuda {

// Reads the lane's channels, which start at `first`, of a row of floats. Those from `width` on are `absent`.
template <int kCount>
FARSPAN_DEVICE void load_channels(const float* row, int first, int width, bool in_pairs, float absent,
                                  float (&channels)[kCount]) {
  if (in_pairs) {
    const auto* pairs = reinterpret_cast<const FloatPair*>(row + first);
    FARSPAN_UNROLL
    for (int n = 0; n < kCount / 2; ++n) {
      const FloatPair pair = 8 * n < width - first ? pairs[4 * n] : FloatPair{absent, absent};
      channels[2 * n] = pair.first;
      channels[2 * n + 1] = pair.second;
    }
  } else {
    FARSPAN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int at = i / 2 * 8 + i % 2;
      channels[i] = at < width - first ? row[first + at] : absent;
    }
  }
}

template <int kCount>
FARSPAN_DEVICE void load_query(const AttendArgs& args, const QueryRow& row, int first,
                               float (&channels)[kCount]) {
  load_channels(args.queries.at(row.token, row.head), first, row.keys.empty() ? 0 : args.key_width,
                args.in_pairs, 0, channels);
}

// Rounds a query to row r of the fragments. Returns what its products must be multiplied by. `balance` is
// optional.
template <int kSteps>
FARSPAN_DEVICE float round_query(const AttendArgs& args, const float* balance, int first,
                                 float (&channels)[4 * kSteps], int r, Words<4> (&fragments)[kSteps]) {
  if (balance) {
    float factors[4 * kSteps];
    load_channels(balance, first, args.key_width, args.in_pairs, 1, factors);
    FARSPAN_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) channels[i] *= factors[i];
  }
  uint32_t amax = 0;
  FARSPAN_UNROLL
  for (int i = 0; i < 4 * kSteps; ++i) amax = update_amax(amax, channels[i]);
  const HalfRange range(reduce<4>(amax, [](uint32_t a, uint32_t b) { return a > b ? a : b; }));
  FARSPAN_UNROLL
  for (int n = 0; n < 2 * kSteps; ++n)
    fragments[n / 2].at[n % 2 * 2 + r] =
        pack(Half::f16, channels[2 * n] * range.up, channels[2 * n + 1] * range.up);
  return range.down * args.scale;
}

FARSPAN_DEVICE float max_of_row(float own) {
  return reduce<4>(own, [](float a, float b) { return fmaxf(a, b); });
}
FARSPAN_DEVICE float sum_of_row(float own) {
  return reduce<4>(own, [](float a, float b) { return a + b; });
}

// Also what a sum is multiplied by when its largest score rises from `score` to `max`.
FARSPAN_DEVICE float weight_of(float score, float max) { return fast_exp2(score - safe_max(max)); }

// A lane adds its four weights among 16 keys first, and then these sums in order.
FARSPAN_DEVICE float sum_of_weights(float a, float b, float c, float d) { return (a + b) + (c + d); }

// The softmax of two rows over one segment, so far.
struct OnlineSoftmax {
  float max[2] = {-INFINITY, -INFINITY};
  float sums[2] = {};  // each row's sum of weights, over this lane's columns only

  // Turns a tile's scores into weights, and gives what the earlier values must be multiplied by.
  template <int kFragments>
  FARSPAN_DEVICE void add(float (&scores)[kFragments][4], float (&rescale)[2]) {
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      float largest = max[r];
      FARSPAN_UNROLL
      for (int n = 0; n < kFragments; ++n)
        largest = fmaxf(largest, fmaxf(scores[n][2 * r], scores[n][2 * r + 1]));
      largest = max_of_row(largest);
      rescale[r] = weight_of(max[r], largest);
      max[r] = largest;
      sums[r] *= rescale[r];
    }
    FARSPAN_UNROLL
    for (int n = 0; n < kFragments; n += 2) {
      FARSPAN_UNROLL
      for (int i = 0; i < 8; ++i)
        scores[n + i / 4][i % 4] = weight_of(scores[n + i / 4][i % 4], max[i / 2 % 2]);
      FARSPAN_UNROLL
      for (int r = 0; r < 2; ++r)
        sums[r] += sum_of_weights(scores[n][2 * r], scores[n][2 * r + 1], scores[n + 1][2 * r],
                                  scores[n + 1][2 * r + 1]);
    }
  }
};

template <int kFragments>
FARSPAN_DEVICE void scale_rows(float (&fragments)[kFragments][4], const float (&factors)[2]) {
  FARSPAN_UNROLL
  for (int i = 0; i < 4 * kFragments; ++i) fragments[i / 4][i % 4] *= factors[i / 2 % 2];
}

// `keys` count from the lane's first column.
template <int kFragments>
FARSPAN_DEVICE void mask_row(float (&scores)[kFragments][4], int r, Range keys) {
  FARSPAN_UNROLL
  for (int i = 0; i < 2 * kFragments; ++i) {
    float& score = scores[i / 2][2 * r + i % 2];
    score = keys.holds(i / 2 * 8 + i % 2) ? score : -INFINITY;
  }
}

template <int kSteps>
FARSPAN_DEVICE void round_weights(const float (&weights)[2 * kSteps][4], Words<4> (&fragments)[kSteps]) {
  FARSPAN_UNROLL
  for (int i = 0; i < 4 * kSteps; ++i)
    fragments[i / 4].at[i % 4] = pack(Half::f16, weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
}

// Folds row r, whose channels start at `first`, into global memory. Several loads go out together, so that
// their waits overlap.
template <int kFragments>
FARSPAN_DEVICE void fold_row(const AttendArgs& args, const SegmentEnd& end, int first,
                             const float (&values)[kFragments][4], int r) {
  constexpr int kAtOnce = kFragments < 8 ? kFragments : 8;
  const int width = args.partial.width - first;
  auto* stored = reinterpret_cast<FloatPair*>(end.values() + first);
  FARSPAN_UNROLL
  for (int batch = 0; batch < kFragments; batch += kAtOnce) {
    FloatPair earlier[kAtOnce];
    FARSPAN_UNROLL
    for (int n = batch; n < batch + kAtOnce; ++n)
      earlier[n - batch] = end.has_earlier() && 8 * n < width ? stored[4 * n] : FloatPair{};
    FARSPAN_UNROLL
    for (int n = batch; n < batch + kAtOnce; ++n) {
      const FloatPair folded{end.fold()(earlier[n - batch].first, values[n][2 * r]) * end.factor(),
                             end.fold()(earlier[n - batch].second, values[n][2 * r + 1]) * end.factor()};
      if (8 * n < width) stored[4 * n] = folded;
    }
  }
}

// A whole attention has no segment in which to store a row without keys. Threads `first`, ... of `threads`
// call this.
FARSPAN_DEVICE void zero_rows_without_keys(const AttendArgs& args, const Work& work, int first, int threads) {
  if (!args.whole || args.split.segments > 0) return;
  FARSPAN_ROLLED
  for (int index = first; index < work.rows.end - work.rows.begin; index += threads) {
    const QueryRow row = QueryRow::of(args, work, index);
    FARSPAN_ROLLED
    for (int at = 0; row.keys.empty() && at < args.partial.width; ++at)
      args.partial.values.at(row.token, row.head)[at] = 0;
  }
}

}  // namespace farspan::cuda
