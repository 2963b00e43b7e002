#pragma once

#include "backends/cuda/attention/latent_queries.h"

namespace farspan::cuda::latent {

// The warpgroup that scores each tile's keys, and turns the scores into weights by an online softmax.
template <int kPanels>
class ScoreGroup {
 public:
  FARSPAN_DEVICE ScoreGroup(const LatentArgs& args, const Work& work) : args_(args), work_(work) {}

  FARSPAN_DEVICE void run() {
    const Range common = common_keys();
    QueryLoader<kPanels>::load(args_, work_, queries_);
    for (int key = first_key_of(work_), buffer = 0;; key += kTileKeys) {
      FARSPAN_UNROLL
      for (int r = 0; r < 2; ++r) {
        max_[r] = -INFINITY;
        sums_[r] = 0;
      }
      FARSPAN_ROLLED
      for (;; key += kTileKeys) {
        add_tile(key, buffer, key >= common.begin && key + kTileKeys <= common.end);
        buffer = next_buffer(buffer);
        if (ends_segment(work_, key)) break;
      }
      end_segment(key);
      if (is_last_tile(work_, key)) break;
    }
    sync_threads(kKeysReady, kThreads);
    // This waits, since a barrier for the whole block might count a warp's exit as a second arrival.
    sync_threads(kWeightsReady, kThreads);
  }

 private:
  using Scores = float[kTileKeys / 8][4];
  // A row's maximum is raised only by a score so far above it, so that its sums are seldom rescaled.
  static constexpr float kHeadroom = 8;
  // The k-step at which the weights of the tile before are announced.
  static constexpr int kAnnouncingStep = 24;

  // Returns the keys that all of the block's rows see.
  FARSPAN_DEVICE Range common_keys() const {
    const AttendArgs& attend = args_.attend;
    Range common{0, INT32_MAX};
    const int last_token = (work_.rows.end - 1) / attend.group;
    for (int token = work_.rows.begin / attend.group + Member().lane; token <= last_token; token += kLanes)
      common = common.within(keys_of(attend, token));
    const Range reversed = warp_hull({common.end, common.begin});
    return {reversed.end, reversed.begin};
  }

  FARSPAN_DEVICE void add_tile(int key, int buffer, bool all_seen) {
    Scores scores;
    sync_threads(kKeysReady, kThreads);
    multiply(buffer, scores);
    sync_threads(kAmongScores, kWarpgroup);

    const Member own;
    if (!all_seen && own.row(0) == 0) clear_bad_values(buffer, scores);
    // A key that is not finite has no finite score. Adding 0 times the score makes NaN of it.
    for_each(scores,
             [&](float& score, int /*key*/, int r) { score = fmaf(score, queries_.scales[r], score * 0); });
    if (!all_seen) mask(key, scores);
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) weigh(own, r, key, buffer, scores);
    publish_to_products();
  }

  // The values' products for the tile before thus queue behind these, and run during this tile's softmax.
  FARSPAN_DEVICE void multiply(int buffer, Scores& scores) {
    const SharedMatrix keys = shared_matrix(buffer);
    const auto keys_at = [&](int k_step) { return keys.plus(k_step / 4 * kPanelBytes + k_step % 4 * 32); };
    begin_products();
    start_product<Half::f16, Major::k>(scores, compact_matrix(kQueryStep), keys_at(kRegisterKSteps), false);
    FARSPAN_UNROLL
    for (int k_step = 4 * kValuePanels; k_step < 4 * kPanels; ++k_step)
      start_product<Half::f16, Major::k>(scores, shared_matrix(kQueryTails + k_step % 4 * 32),
                                         keys_at(k_step), true);
    FARSPAN_UNROLL
    for (int k_step = 0; k_step < kRegisterKSteps; ++k_step) {
      if (k_step == kAnnouncingStep) signal_threads(kWeightsReady, kThreads);
      start_product<Half::f16, Major::k>(scores, queries_.fragments[k_step], keys_at(k_step), true);
    }
    commit_products();
    wait_for_products<0>(scores);
  }

  // A weight of 0 would carry a value that is not finite to the queries that do not see its key. The four
  // lanes of any one row know all such keys.
  FARSPAN_DEVICE static void clear_bad_values(int buffer, Scores& scores) {
    uint64_t bad = 0;
    for_each(scores, [&](float score, int key, int r) {
      if (r == 0 && !(fabsf(score) < INFINITY)) bad |= uint64_t{1} << key;
    });
    FARSPAN_ROLLED
    for (int row = buffer + Member().column() * kPanelRowBytes; bad != 0; bad >>= 1, row += kPanelRowBytes) {
      FARSPAN_ROLLED
      for (int chunk = 0; (bad & 1) != 0 && chunk < 8 * kValuePanels; ++chunk)
        store_shared<4>(row + (chunk >> 3) * kPanelBytes + (chunk & 7) * 16, {});
    }
  }

  FARSPAN_DEVICE void mask(int first_key, Scores& scores) const {
    const Member own;
    Range seen[2];
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Range keys = QueryRow::of(args_.attend, work_, own.row(r)).keys;
      seen[r] = {keys.begin - first_key - own.column(), keys.end - first_key - own.column()};
    }
    for_each(scores, [&](float& score, int key, int r) { score = seen[r].holds(key) ? score : -INFINITY; });
  }

  // Adds a tile to one row's softmax, and stores its weights.
  FARSPAN_DEVICE void weigh(const Member& own, int r, int key, int buffer, const Scores& scores) {
    float largest = -INFINITY;
    FARSPAN_UNROLL
    for (const float(&four)[4] : scores) largest = fmaxf(largest, fmaxf(four[2 * r], four[2 * r + 1]));
    largest = reduce<4>(largest, [](float a, float b) { return fmaxf(a, b); });
    const bool rises = largest > max_[r] + kHeadroom;
    const float rescale = rises ? fast_exp2(max_[r] - largest) : 1.0F;
    if (own.column() == 0) store_float(rescale_at(key, own.row(r)), rescale);
    max_[r] = rises ? largest : max_[r];
    sums_[r] *= rescale;
    const int start = swizzled(buffer + kWeights + own.row(r) * kPanelRowBytes + 2 * own.column());
    FARSPAN_UNROLL
    for (int n = 0; n < kTileKeys / 8; ++n) {
      const float first = fast_exp2(scores[n][2 * r] - safe_max(max_[r]));
      const float second = fast_exp2(scores[n][2 * r + 1] - safe_max(max_[r]));
      sums_[r] += first + second;
      store_shared<1>(start ^ 16 * n, {{pack(Half::f16, first, second)}});
    }
  }

  // Stores the totals, and leaves the factors of the values for their warpgroups.
  FARSPAN_DEVICE void end_segment(int key) const {
    const Member own;
    const LatentOutput& output = args_.output;
    const bool finishes = output.values.data != nullptr && is_last_tile(work_, key);
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      QueryRow row = QueryRow::of(args_.attend, work_, own.row(r));
      if (finishes && work_.rows.holds(work_.rows.begin + own.row(r))) row.keys = {0, INT32_MAX};
      const float sum = reduce<4>(sums_[r], [](float a, float b) { return a + b; });
      if (own.column() != 0) continue;
      const SegmentEnd end(args_.attend, row, key / kSegment, max_[r], sum);
      store_shared<2>(
          fold_at(work_, key, own.row(r)),
          {{bits_of(end.fold().rescale), bits_of(end.seen() ? end.fold().segment_scale : -1.0F)}});
      if (end.seen()) end.store_totals();
      if (!finishes) continue;
      const Totals totals = end.totals();
      if (end.seen() && output.lse.data) *output.lse.at(row.token, row.head) = totals.lse();
      store_float(kFactors + 4 * own.row(r), totals.sum != 0 ? totals.factor(output.sink, row.head) : 0.0F);
    }
  }

  const LatentArgs& args_;
  const Work& work_;
  Queries queries_;
  float max_[2];
  float sums_[2];  // each row's sum of weights, over this lane's columns only
};

}  // namespace farspan::cuda::latent
