#pragma once

// Backend::attend on tensor cores. Prefill, decode and the sparse forms are this one kernel; docs/cuda.md
// gives the reasons for its shape.

#include "backends/cuda/attention_work.h"
#include "backends/cuda/fold.h"

namespace farspan::cuda {

// A warp's 16 query rows and its slice of their channels, in registers. A lane has parts of two rows, g and
// g + 8, and of each 8 keys or channels the columns c and c + 1: see mma(). Index i of a fragment is in row i
// / 2.
template <class T>
class WarpAttention {
  static constexpr int kKeySlice = T::kKeyWidth / T::kSlices;
  static constexpr int kValueSlice = T::kValueWidth / T::kSlices;
  static constexpr int kScoreFragments = T::kTileKeys / 8;

 public:
  using Scores = float[kScoreFragments][4];
  static constexpr int kExchangeBytes = T::kSlices > 1 ? kScoreFragments* T::kThreads * 16 : 0;

  FARSPAN_DEVICE WarpAttention(const AttendArgs& args, const Work& work, const float* balance)
      : args_(args), work_(work) {
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      const bool live = work.rows.holds(row(r));
      keys_[r] = live ? keys_of(args, token(r)) : Range::none();
      load_query(r, live ? args.queries.at(token(r), head(r)) : nullptr, live ? args.key_width : 0, balance);
    }
    warp_keys_ = warp_hull(keys_[0].hull(keys_[1]));
    clear();
  }

  // The same for the whole warp. Skipping a tile of which a row sees nothing changes none of its bits.
  FARSPAN_DEVICE bool sees(int first_key) const {
    return warp_keys_.meets({first_key, first_key + T::kTileKeys});
  }

  FARSPAN_DEVICE static int column() { return lane_index() % 4 * 2; }

  // This slice's share of the scaled scores.
  FARSPAN_DEVICE void score(int keys, Scores& scores) const {
    const int lane = lane_index();
    const int own =
        keys + (lane % 8 + lane / 16 * 8) * T::kPitch + 2 * (slice() * kKeySlice + lane / 8 % 2 * 8);
    FARSPAN_UNROLL
    for (int step = 0; step < kKeySlice / 16; ++step) {
      FARSPAN_UNROLL
      for (int n = 0; n < kScoreFragments; n += 2) {
        const Words<4> b = load_matrices(own + 8 * n * T::kPitch + 32 * step);
        mma(Half::f16, scores[n], queries_[step], b.at[0], b.at[1]);
        mma(Half::f16, scores[n + 1], queries_[step], b.at[2], b.at[3]);
      }
    }
    for_each(scores, [&](float& score, int /*key*/, int r) { score *= scales_[r]; });
  }

  // Adds up the slices' shares, in one order in each of their warps. The whole block calls it.
  FARSPAN_DEVICE static void join_slices(int exchange, bool active, Scores& scores) {
    const auto place = [&](int warp, int n) {
      return exchange + 16 * (n * T::kThreads + warp * kLanes + lane_index());
    };
    FARSPAN_UNROLL
    for (int n = 0; n < kScoreFragments; ++n) {
      const float(&own)[4] = scores[n];
      if (active) {
        store_shared<4>(place(warp_index(), n),
                        {{bits_of(own[0]), bits_of(own[1]), bits_of(own[2]), bits_of(own[3])}});
      }
    }
    sync_block();
    if (!active) return;
    FARSPAN_UNROLL
    for (int from = 0; from < T::kSlices; ++from) {
      FARSPAN_UNROLL
      for (int n = 0; n < kScoreFragments; ++n) {
        const Words<4> share = load_shared<4>(place(warp_index() - slice() + from, n));
        FARSPAN_UNROLL
        for (int i = 0; i < 4; ++i) scores[n][i] = float_of(share.at[i]) + (from > 0 ? scores[n][i] : -0.0F);
      }
    }
  }

  // One step of the online softmax. It turns scores into weights.
  FARSPAN_DEVICE void weigh(int first_key, Scores& scores) {
    if (first_key < greater(keys_[0].begin, keys_[1].begin) ||
        first_key + T::kTileKeys > lesser(keys_[0].end, keys_[1].end)) {
      for_each(scores, [&](float& score, int key, int r) {
        score = keys_[r].holds(first_key + key) ? score : -INFINITY;
      });
    }
    float peaks[2] = {max_[0], max_[1]};
    for_each(scores, [&](float score, int /*key*/, int r) { peaks[r] = fmaxf(peaks[r], score); });
    float kept[2];
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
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
  }

  FARSPAN_DEVICE void add_values(int values, const Scores& weights) {
    const int own =
        values + lane_index() % 16 * T::kPitch + 2 * (slice() * kValueSlice + lane_index() / 16 * 8);
    FARSPAN_UNROLL
    for (int step = 0; step < T::kTileKeys / 16; ++step) {
      Words<4> a;
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float(&from)[4] = weights[2 * step + i / 2];
        a.at[i] = pack(Half::f16, from[i % 2 * 2], from[i % 2 * 2 + 1]);
      }
      FARSPAN_UNROLL
      for (int n = 0; n < kValueSlice / 8; n += 2) {
        const Words<4> b = load_matrices_transposed(own + 16 * step * T::kPitch + 16 * n);
        mma(Half::f16, values_[n], a, b.at[0], b.at[1]);
        mma(Half::f16, values_[n + 1], a, b.at[2], b.at[3]);
      }
    }
  }

  // Folds the segment into the partial result, or with split-K stores it. The whole block calls it.
  FARSPAN_DEVICE void end_segment(int segment) {
    const bool split = args_.segments > 0;
    const PartialView& into = split ? args_.split : args_.partial;
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float sum = reduce<4>(sums_[r], [](float a, float b) { return a + b; });
      const bool seen = keys_[r].meets({segment * kSegment, (segment + 1) * kSegment});
      const int64_t t = split ? int64_t{token(r)} * args_.segments + segment : token(r);
      const float earlier_sum = seen && !split ? *into.sum.at(t, head(r)) : 0.0F;
      const Fold fold = Fold::of(earlier_sum != 0 ? *into.max.at(t, head(r)) : -INFINITY, max_[r]);
      sync_block();  // all the lanes of a row have read what one of them now writes
      if (!seen) continue;
      if (slice() == 0 && column() == 0) {
        *into.max.at(t, head(r)) = fold.max;
        *into.sum.at(t, head(r)) = fold(earlier_sum, sum);
      }
      fold_values(r, fold, earlier_sum != 0, into.values.at(t, head(r)));
    }
    clear();
  }

 private:
  FARSPAN_DEVICE static int slice() { return warp_index() % T::kSlices; }
  FARSPAN_DEVICE int row(int r) const {
    return work_.rows.begin + warp_index() / T::kSlices * 16 + lane_index() / 4 + 8 * r;
  }
  FARSPAN_DEVICE int token(int r) const { return row(r) / args_.group; }
  FARSPAN_DEVICE int head(int r) const { return work_.kv_head * args_.group + row(r) % args_.group; }

  // Calls visit(element, its column, which of the lane's two rows).
  template <int N, class Visit>
  FARSPAN_DEVICE static void for_each(float (&fragments)[N][4], Visit visit) {
    FARSPAN_UNROLL
    for (int n = 0; n < N; ++n) {
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) visit(fragments[n][i], 8 * n + column() + i % 2, i / 2);
    }
  }

  FARSPAN_DEVICE void clear() {
    max_[0] = max_[1] = -INFINITY;
    sums_[0] = sums_[1] = 0;
    for_each(values_, [](float& value, int /*channel*/, int /*r*/) { value = 0; });
  }

  // A power of two brings the slice's peak to [2^14, 2^15), so that a query of any size keeps its 11 bits.
  FARSPAN_DEVICE void load_query(int r, const float* query, int width, const float* balance) {
    const int first = slice() * kKeySlice + column();
    const auto channel = [&](int offset) {
      const int at = first + offset;
      return at < width ? query[at] * (balance ? balance[at] : 1.0F) : 0.0F;
    };
    int exponent = 15;
    FARSPAN_UNROLL
    for (int i = 0; i < kKeySlice / 4; ++i) {
      exponent = greater(exponent, static_cast<int>(bits_of(channel(i / 2 * 8 + i % 2)) >> 23 & 0xFF));
    }
    exponent = reduce<4>(exponent, [](int a, int b) { return greater(a, b); });
    const float up = float_of((127 + 14 + 127 - exponent) << 23);
    scales_[r] = exponent == 0xFF ? NAN : float_of((exponent - 14) << 23) * args_.scale;
    FARSPAN_UNROLL
    for (int n = 0; n < kKeySlice / 8; ++n) {
      queries_[n / 2].at[n % 2 * 2 + r] = pack(Half::f16, channel(8 * n) * up, channel(8 * n + 1) * up);
    }
  }

  // A few loads go out together, so that their waits overlap.
  FARSPAN_DEVICE void fold_values(int r, const Fold& fold, bool has_earlier, float* row) const {
    constexpr int kAtOnce = 8;
    const int first = slice() * kValueSlice + column();
    const int width = args_.partial.width - first;
    FARSPAN_UNROLL
    for (int batch = 0; batch < kValueSlice / 4; batch += kAtOnce) {
      float earlier[kAtOnce];
      FARSPAN_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int at = (batch + i) / 2 * 8 + i % 2;
        earlier[i] = has_earlier && at < width ? row[first + at] : 0.0F;
      }
      FARSPAN_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int at = (batch + i) / 2 * 8 + i % 2;
        if (at < width) row[first + at] = fold(earlier[i], values_[(batch + i) / 2][2 * r + i % 2]);
      }
    }
  }

  const AttendArgs& args_;
  const Work& work_;
  Range keys_[2];
  Range warp_keys_;
  Words<4> queries_[kKeySlice / 16];
  float scales_[2];
  float max_[2];
  float sums_[2];  // of this lane's columns
  float values_[kValueSlice / 8][4];
};

template <class T, template <class> class TilesOf>
struct Attend {
  using Tiles = TilesOf<T>;
  using Warp = WarpAttention<T>;
  static constexpr int kThreads = T::kThreads;
  static constexpr int kSharedBytes = Tiles::kSharedBytes + Warp::kExchangeBytes;

  AttendArgs args;
  typename Tiles::Pages pages;
  int blocks;

  static void start(const AttendArgs& args, const typename Tiles::Pages& pages, Stream stream) {
    const Grid grid = grid_for(args, T::kRows);
    launch(Attend{args, pages, grid.x}, grid, stream);
  }

  FARSPAN_DEVICE void run() const {
    // Later queries see more keys, so they go first.
    const Work work = find_work<T::kRows>(args, blocks - 1 - block_index().x);
    if (work.keys.empty()) return;
    int key = work.keys.begin / T::kTileKeys * T::kTileKeys;
    Tiles tiles(pages, work, key);
    Warp warp(args, work, Tiles::balance(pages, work.kv_head));
    while (key < work.keys.end) {
      const int segment = key / kSegment;
      FARSPAN_ROLLED
      for (const int end = lesser(work.keys.end, (segment + 1) * kSegment); key < end; key += T::kTileKeys) {
        tiles.advance(key);
        add_tile(tiles, key, warp);
      }
      warp.end_segment(segment);
    }
  }

  FARSPAN_DEVICE static void add_tile(const Tiles& tiles, int first_key, Warp& warp) {
    const bool active = warp.sees(first_key);
    typename Warp::Scores scores = {};
    if (active) warp.score(tiles.keys(), scores);
    if constexpr (T::kSlices > 1) Warp::join_slices(Tiles::kSharedBytes, active, scores);
    if (!active) return;
    FARSPAN_UNROLL
    for (int n = 0; n < T::kTileKeys / 8; ++n) tiles.spoil(8 * n + Warp::column(), scores[n]);
    warp.weigh(first_key, scores);
    warp.add_values(tiles.values(), scores);
  }
};

}  // namespace farspan::cuda
