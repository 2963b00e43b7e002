#pragma once

#include "backends/cuda/attention/fold.h"
#include "backends/cuda/attention/tiling.h"
#include "backends/cuda/device/half_range.h"

namespace farspan::cuda {

// A warp's query rows and its slice of their channels, in registers. Of each 16 rows a lane has parts of two,
// g and g + 8, and of each 8 keys or channels the columns c and c + 1: see mma(). Its own rows are numbered
// r. Its shared memory starts at kBase.
template <class T, int kBase>
class WarpAttention {
  static constexpr int kWarpRows = 16 * T::kStack;
  static constexpr int kOwnRows = 2 * T::kStack;
  static constexpr int kKeySlice = T::kKeyWidth / T::kSlices;
  static constexpr int kValueSlice = T::kValueWidth / T::kSlices;
  static constexpr int kSteps = kKeySlice / 16;
  static constexpr int kHeldSteps = kSteps - T::kParkedSteps;
  static constexpr int kScoreFragments = T::kTileKeys / 8;

  // Each row's QueryRow, which is too seldom read to deserve registers. Then slots of 16 bytes for each
  // thread.
  static constexpr int kParked = kBase + 16 * T::kRows;
  static constexpr int kExchange = kParked + 16 * T::kThreads * T::kStack * T::kParkedSteps;
  static_assert(T::kSlices == 1 || (T::kSlices == 2 && T::kStack == 1));

 public:
  using Scores = float[T::kStack][kScoreFragments][4];
  using Weights = Words<4>[T::kStack][T::kTileKeys / 16];
  static constexpr int kSharedEnd = kExchange + (T::kSlices > 1 ? 16 * T::kThreads * kScoreFragments : 0);

  // How much of a tile the warp's rows see.
  enum class Sight : uint8_t { none, some, all };

  // The block must pass a barrier before it calls anything else.
  FARSPAN_DEVICE WarpAttention(const AttendArgs& args, const Work& work, const float* balance) : args_(args) {
    const int own = thread();
    FARSPAN_UNROLL
    for (int s = 0; s < T::kStack; ++s) {
      Words<4> steps[kSteps];
      FARSPAN_UNROLL
      for (int r = 2 * s; r < 2 * s + 2; ++r) {
        const QueryRow row = QueryRow::of(args, work, row_in_block(own, r));
        if (leads_rows(own)) row.store(kBase + 16 * row_in_block(own, r));
        scales_[r] = load_query(own, row, balance, r % 2, steps);
      }
      FARSPAN_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (step < kHeldSteps) {
          queries_[s][step] = steps[step];
        } else {
          store_shared<4>(parked(own, s, step), steps[step]);
        }
      }
    }
    clear();
  }

  // The same for the whole warp. Skipping a tile of which a row sees nothing changes none of its bits, and a
  // row with no keys at all is never stored.
  FARSPAN_DEVICE static Sight sight_of(int first_key) {
    const int own = thread();
    const Range keys = row_at(first_row(own) + own % kWarpRows).keys;
    const int end = first_key + T::kTileKeys;
    if (ballot(keys.meets({first_key, end})) == 0) return Sight::none;
    return ballot(!keys.empty() && (keys.begin > first_key || keys.end < end)) != 0 ? Sight::some
                                                                                    : Sight::all;
  }

  // This slice's share of the scaled scores.
  FARSPAN_DEVICE void score(int tile, Scores& scores) const {
    const int own = thread();
    const int start =
        tile + (own % 8 + own / 16 % 2 * 8) * T::kPitch + 2 * (slice(own) * kKeySlice + own / 8 % 2 * 8);
    for_each(scores, [](float& score, int /*key*/, int /*r*/) { score = 0; });
    FARSPAN_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Words<4> a[T::kStack];
      FARSPAN_UNROLL
      for (int s = 0; s < T::kStack; ++s) {
        a[s] = step < kHeldSteps ? queries_[s][step] : load_shared<4>(parked(own, s, step));
      }
      FARSPAN_UNROLL
      for (int n = 0; n < kScoreFragments; n += 2) {
        add_products(a, load_matrices(start + 8 * n * T::kPitch + 32 * step), n, scores);
      }
    }
    for_each(scores, [&](float& score, int /*key*/, int r) { score *= scales_[r]; });
  }

  // With a barrier between these, both slices' warps have the sum of their shares.
  FARSPAN_DEVICE static void offer_share(const Scores& scores) {
    const int own = thread();
    FARSPAN_UNROLL
    for (int n = 0; n < kScoreFragments; ++n) {
      const float(&share)[4] = scores[0][n];
      store_shared<4>(slot(kExchange, n, own),
                      {{bits_of(share[0]), bits_of(share[1]), bits_of(share[2]), bits_of(share[3])}});
    }
  }
  FARSPAN_DEVICE static void add_other_share(Scores& scores) {
    const int other = thread() ^ kLanes;
    FARSPAN_UNROLL
    for (int n = 0; n < kScoreFragments; ++n) {
      const Words<4> share = load_shared<4>(slot(kExchange, n, other));
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) scores[0][n][i] += float_of(share.at[i]);
    }
  }

  FARSPAN_DEVICE static void mask(int first_key, Scores& scores) {
    const int own = thread();
    Range seen[kOwnRows];
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const Range keys = row_at(row_in_block(own, r)).keys;
      seen[r] = {keys.begin - first_key - column(own), keys.end - first_key - column(own)};
    }
    for_each(scores, [&](float& score, int key, int r) { score = seen[r].holds(key) ? score : -INFINITY; });
  }

  // One step of the online softmax.
  FARSPAN_DEVICE void weigh(Scores& scores, Weights& weights) {
    float peaks[kOwnRows];
    float kept[kOwnRows];
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) peaks[r] = max_[r];
    for_each(scores, [&](float score, int /*key*/, int r) { peaks[r] = fmaxf(peaks[r], score); });
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const float max = reduce<4>(peaks[r], [](float a, float b) { return fmaxf(a, b); });
      kept[r] = fast_exp2(max_[r] - origin_of(max));
      max_[r] = max;
      sums_[r] *= kept[r];
    }
    for_each(scores, [&](float& score, int /*key*/, int r) {
      score = fast_exp2(score - origin_of(max_[r]));
      sums_[r] += score;
    });
    for_each(values_, [&](float& value, int /*channel*/, int r) { value *= kept[r]; });
    FARSPAN_UNROLL
    for (int s = 0; s < T::kStack; ++s) {
      FARSPAN_UNROLL
      for (int i = 0; i < 2 * kScoreFragments; ++i) {
        const float(&from)[4] = scores[s][i / 2];
        weights[s][i / 4].at[i % 4] = pack(Half::f16, from[i % 2 * 2], from[i % 2 * 2 + 1]);
      }
    }
  }

  FARSPAN_DEVICE void add_values(int tile, const Weights& weights) {
    const int own = thread();
    const int start = tile + own % 16 * T::kPitch + 2 * (slice(own) * kValueSlice + own / 16 % 2 * 8);
    FARSPAN_UNROLL
    for (int step = 0; step < T::kTileKeys / 16; ++step) {
      Words<4> a[T::kStack];
      FARSPAN_UNROLL
      for (int s = 0; s < T::kStack; ++s) a[s] = weights[s][step];
      FARSPAN_UNROLL
      for (int n = 0; n < kValueSlice / 8; n += 2) {
        add_products(a, load_matrices_transposed(start + 16 * step * T::kPitch + 16 * n), n, values_);
      }
    }
  }

  // Makes NaN of the results that see this key.
  FARSPAN_DEVICE void spoil(int key) {
    const int own = thread();
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r)
      sums_[r] = row_at(row_in_block(own, r)).keys.holds(key) ? NAN : sums_[r];
  }

  // The whole block calls it.
  FARSPAN_DEVICE void end_segment(int segment) {
    const int own = thread();
    SegmentEnd ends[kOwnRows];
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      ends[r] = {args_, row_at(row_in_block(own, r)), segment, max_[r],
                 reduce<4>(sums_[r], [](float a, float b) { return a + b; })};
    }
    T::kSlices > 1 ? sync_block() : sync_warp();
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      if (ends[r].seen() && leads_rows(own)) ends[r].store_totals();
    }
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      if (ends[r].seen()) fold_values(own, r, ends[r]);
    }
    clear();
  }

 private:
  struct alignas(8) TwoValues {
    float first;
    float second;
  };

  // Nothing that follows from it is worth a register across the loop.
  FARSPAN_DEVICE static int thread() { return anew(thread_index()) & (T::kThreads - 1); }
  FARSPAN_DEVICE static int slice(int own) { return own / kLanes % T::kSlices; }
  FARSPAN_DEVICE static int column(int own) { return own % 4 * 2; }
  FARSPAN_DEVICE static bool leads_rows(int own) { return slice(own) == 0 && column(own) == 0; }
  FARSPAN_DEVICE static int first_row(int own) { return own / kLanes / T::kSlices * kWarpRows; }
  FARSPAN_DEVICE static int row_in_block(int own, int r) { return first_row(own) + own % kLanes / 4 + 8 * r; }
  FARSPAN_DEVICE static int slot(int area, int index, int own) {
    return area + 16 * (index * T::kThreads + own);
  }
  FARSPAN_DEVICE static int parked(int own, int s, int step) {
    return slot(kParked, (step - kHeldSteps) * T::kStack + s, own);
  }

  // Calls visit(element, its column less the lane's first, r).
  template <int N, class Visit>
  FARSPAN_DEVICE static void for_each(float (&fragments)[T::kStack][N][4], Visit visit) {
    FARSPAN_UNROLL
    for (int s = 0; s < T::kStack; ++s) {
      FARSPAN_UNROLL
      for (int n = 0; n < N; ++n) {
        FARSPAN_UNROLL
        for (int i = 0; i < 4; ++i) visit(fragments[s][n][i], 8 * n + i % 2, 2 * s + i / 2);
      }
    }
  }

  // `b` has the 16 columns of fragments n and n + 1.
  template <int N>
  FARSPAN_DEVICE static void add_products(const Words<4> (&a)[T::kStack], const Words<4>& b, int n,
                                          float (&sums)[T::kStack][N][4]) {
    FARSPAN_UNROLL
    for (int s = 0; s < T::kStack; ++s) {
      mma(Half::f16, sums[s][n], a[s], b.at[0], b.at[1]);
      mma(Half::f16, sums[s][n + 1], a[s], b.at[2], b.at[3]);
    }
  }

  FARSPAN_DEVICE static QueryRow row_at(int index) { return QueryRow::load(kBase + 16 * index); }

  FARSPAN_DEVICE void clear() {
    FARSPAN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      max_[r] = -INFINITY;
      sums_[r] = 0;
    }
    for_each(values_, [](float& value, int /*channel*/, int /*r*/) { value = 0; });
  }

  // Returns what the slice's products must be multiplied by.
  FARSPAN_DEVICE float load_query(int own, const QueryRow& row, const float* balance, int half,
                                  Words<4> (&steps)[kSteps]) const {
    const int first = slice(own) * kKeySlice + column(own);
    const int width = row.keys.empty() ? 0 : args_.key_width - first;
    const float* query = args_.queries.at(row.token, row.head);
    float channels[kKeySlice / 4];
    uint32_t peak = 0;
    FARSPAN_UNROLL
    for (int i = 0; i < kKeySlice / 4; ++i) {
      const int at = i / 2 * 8 + i % 2;
      channels[i] =
          (at < width ? query[first + at] : 0.0F) * (at < width && balance ? balance[first + at] : 1.0F);
      peak = higher_peak(peak, channels[i]);
    }
    const HalfRange range(reduce<4>(peak, [](uint32_t a, uint32_t b) { return a > b ? a : b; }));
    FARSPAN_UNROLL
    for (int n = 0; n < kKeySlice / 8; ++n) {
      steps[n / 2].at[n % 2 * 2 + half] =
          pack(Half::f16, channels[2 * n] * range.up, channels[2 * n + 1] * range.up);
    }
    return range.down * args_.scale;
  }

  // Several loads go out together, so that their waits overlap.
  FARSPAN_DEVICE void fold_values(int own, int r, const SegmentEnd& end) const {
    constexpr int kAtOnce = 8;
    const int first = slice(own) * kValueSlice + column(own);
    const int width = args_.partial.width - first;
    auto* stored = reinterpret_cast<TwoValues*>(end.values() + first);
    FARSPAN_UNROLL
    for (int batch = 0; batch < kValueSlice / 8; batch += kAtOnce) {
      TwoValues earlier[kAtOnce];
      FARSPAN_UNROLL
      for (int n = batch; n < batch + kAtOnce; ++n) {
        earlier[n - batch] = end.has_earlier() && 8 * n < width ? stored[4 * n] : TwoValues{};
      }
      FARSPAN_UNROLL
      for (int n = batch; n < batch + kAtOnce; ++n) {
        const float(&sums)[4] = values_[r / 2][n];
        const TwoValues folded{end.fold()(earlier[n - batch].first, sums[r % 2 * 2]),
                               end.fold()(earlier[n - batch].second, sums[r % 2 * 2 + 1])};
        if (8 * n < width) stored[4 * n] = folded;
      }
    }
  }

  const AttendArgs& args_;
  Words<4> queries_[T::kStack][kSteps];  // the held steps; the compiler drops the others
  float scales_[kOwnRows];
  float max_[kOwnRows];
  float sums_[kOwnRows];  // of this lane's columns
  float values_[T::kStack][kValueSlice / 8][4];
};

}  // namespace farspan::cuda
