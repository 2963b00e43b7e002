#pragma once

#include "backends/cuda/attention/online_softmax.h"
#include "backends/cuda/attention/prefill_block.h"

namespace farspan::cuda {

// A warpgroup's 64 query rows. While the tensor cores multiply one tile's weights with its values, it takes
// the softmax of the next tile's scores. The two warpgroups start their products in turns, so that one's
// softmax also lies beside the other's products.
template <class Block>
class PrefillRows {
  static constexpr int kTileKeys = Block::kTileKeys;
  static constexpr int kKSteps = Block::kWidth / 16;
  static constexpr int kValueFragments = Block::kWidth / 8;
  static constexpr bool kLoadsBothRows = Block::kWidth <= 128;  // two query rows fit the registers at once
  // The names of barriers, one for each warpgroup.
  static constexpr int kTurn = 1;
  static constexpr int kQueriesStored = 3;

 public:
  FARSPAN_DEVICE PrefillRows(const AttendArgs& args, const PackedView& pages)
      : args_(args), pages_(pages), group_(uniform(thread() / kWarpgroup)) {
    if (group_ == 1) end_turn();
  }

  // The work must have keys.
  FARSPAN_DEVICE void attend(const Work& work) {
    float scores[kTileKeys / 8][4];
    Words<4> weights[kTileKeys / 16];
    float rescale[2];
    load_rows(work);
    int key = work.keys.begin / kTileKeys * kTileKeys;
    softmax_ = {};
    start_scores(scores);
    wait_for_products<0>(scores);
    weigh(key, scores, rescale);
    round_weights(scores, weights);
    clear_values();
    FARSPAN_ROLLED
    for (key += kTileKeys; key < work.keys.end; key += kTileKeys) {
      sync_threads(kTurn + group_, Block::kMultipliers);
      start_scores(scores);
      start_values(weights);
      end_turn();
      wait_for_products<1>(scores);
      const OnlineSoftmax ended = softmax_;
      if (key % kSegment == 0) softmax_ = {};
      weigh(key, scores, rescale);
      // The compiler would move the wait for the values above the softmax. It cannot pass this early wait for
      // the next keys, which depends on all the weights, though their sum is never -1.
      if (key + kTileKeys < work.keys.end && softmax_.sums[0] + softmax_.sums[1] != -1)
        key_tiles_.wait_until_full();
      wait_for_products<0>(values_, scores);
      value_tiles_.release();
      round_weights(scores, weights);
      if (key % kSegment == 0) end_segment<false>(work, key / kSegment - 1, ended);
      scale_rows(values_, rescale);  // the factor is 0 at the start of a segment
    }
    start_values(weights);
    wait_for_products<0>(values_);
    value_tiles_.release();
    end_segment<true>(work, (key - 1) / kSegment, softmax_);
  }

 private:
  // The index is opaque, since nothing derived from it is worth a register across the loop.
  FARSPAN_DEVICE static int thread() {
    return (opaque(thread_index()) - kWarpgroup) & (Block::kMultipliers - 1);
  }
  FARSPAN_DEVICE static int column(int tid) { return tid % 4 * 2; }
  FARSPAN_DEVICE static int row_in_block(int tid, int r) {
    return tid / kLanes * 16 + tid % kLanes / 4 + 8 * r;
  }
  FARSPAN_DEVICE static int folded_at(int tid, int n) {
    return Block::kFolded + 16 * (n * Block::kMultipliers + tid);
  }

  FARSPAN_DEVICE void end_turn() const { signal_threads(kTurn + (group_ ^ 1), Block::kMultipliers); }
  FARSPAN_DEVICE bool folds_in_shared() const { return Block::kFoldsInShared && args_.split.segments == 0; }
  FARSPAN_DEVICE QueryRow row_of(const Work& work, int tid, int r) const {
    const int row = work.rows.begin + row_in_block(tid, r);
    return {keys_[r], row / args_.group, work.kv_head * args_.group + row % args_.group};
  }

  FARSPAN_DEVICE void clear_values() {
    FARSPAN_UNROLL
    for (int i = 0; i < 4 * kValueFragments; ++i) values_[i / 4][i % 4] = 0;
  }

  // All loads go out before any is used. So a row counts as having keys until its range is known.
  FARSPAN_DEVICE void load_rows(const Work& work) {
    const int tid = thread();
    float channels[2][4 * kKSteps];
    QueryRow rows[2];
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      keys_[r] = {0, work.rows.begin + row_in_block(tid, r) < work.rows.end};
      rows[r] = row_of(work, tid, r);
      if (r == 0 || kLoadsBothRows) load_query(args_, rows[r], column(tid), channels[r]);
      folded_[r] = {-INFINITY, 0};
    }
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r)
      keys_[r] = rows[r].keys.empty() ? Range::none() : keys_of(args_, rows[r].token);
    has_folded_ = folds_in_shared() && !args_.whole;
    if (has_folded_) load_partial(rows, tid);
    const float* balance = pages_.balance.data ? pages_.balance.at(0, work.kv_head) : nullptr;
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (r == 1 && !kLoadsBothRows) load_query(args_, rows[r], column(tid), channels[r]);
      scales_[r] = round_query(args_, balance, column(tid), channels[r], r, queries_);
    }
    if constexpr (!Block::kQueriesInRegisters) store_queries(tid);
  }

  FARSPAN_DEVICE void load_partial(const QueryRow (&rows)[2], int tid) {
    const PartialView& partial = args_.partial;
    float values[2][2 * kValueFragments];
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      const auto [keys, token, head] = rows[r];
      if (!keys.empty()) folded_[r] = {*partial.max.at(token, head), *partial.sum.at(token, head)};
      load_channels(partial.values.at(token, head), column(tid), keys.empty() ? 0 : partial.width, true, 0,
                    values[r]);
    }
    FARSPAN_UNROLL
    for (int n = 0; n < kValueFragments; ++n) {
      Words<4> words;
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i)
        words.at[i] = folded_[i / 2].sum != 0 ? bits_of(values[i / 2][2 * n + i % 2]) : 0;
      store_shared<4>(folded_at(tid, n), words);
    }
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) folded_[r].max = folded_[r].sum != 0 ? folded_[r].max : -INFINITY;
  }

  FARSPAN_DEVICE static int query_offset(int group, int k_step) {
    return Block::kQueries + (group * Block::kPanels + k_step / 4) * 64 * kPanelRowBytes + k_step % 4 * 32;
  }

  FARSPAN_DEVICE void store_queries(int tid) const {
    sync_threads(kQueriesStored + group_, kWarpgroup);
    FARSPAN_UNROLL
    for (int i = 0; i < 4 * kKSteps; ++i) {
      const int in_panel = row_in_block(tid, i % 2) % 64 * kPanelRowBytes + i / 2 % 2 * 16 + 2 * column(tid);
      store_shared<1>(swizzled(query_offset(group_, i / 4) + in_panel), {{queries_[i / 4].at[i % 4]}});
    }
    publish_to_products();
    sync_threads(kQueriesStored + group_, kWarpgroup);
  }

  FARSPAN_DEVICE void start_scores(float (&scores)[kTileKeys / 8][4]) {
    key_tiles_.wait_until_full();
    const SharedMatrix keys = key_tiles_.matrix(16);
    // Hoisted out of the loop, each k-step's descriptor would take registers.
    const SharedMatrix queries =
        shared_matrix(0).plus(query_offset(Block::kQueriesInRegisters ? 0 : uniform(opaque(group_)), 0));
    begin_products();
    FARSPAN_UNROLL
    for (int k = 0; k < kKSteps; ++k) {
      const SharedMatrix b = keys.plus(k / 4 * Block::kPanelBytes + k % 4 * 32);
      if constexpr (Block::kQueriesInRegisters) {
        start_product<Half::f16, Major::k>(scores, queries_[k], b, k > 0);
      } else {
        start_product<Half::f16, Major::k>(scores, queries.plus(query_offset(0, k)), b, k > 0);
      }
    }
    commit_products();
  }

  FARSPAN_DEVICE void start_values(Words<4> (&weights)[kTileKeys / 16]) {
    value_tiles_.wait_until_full();
    const SharedMatrix values = value_tiles_.matrix(Block::kPanelBytes);
    begin_products(values_, weights);
    FARSPAN_UNROLL
    for (int k = 0; k < kTileKeys / 16; ++k)
      start_product<Half::f16, Major::n>(values_, weights[k], values.plus(16 * k * kPanelRowBytes), true);
    commit_products();
  }

  FARSPAN_DEVICE void weigh(int first_key, float (&scores)[kTileKeys / 8][4], float (&rescale)[2]) {
    key_tiles_.release();
    scale_rows(scores, scales_);
    const Range both = keys_[0].within(keys_[1]);
    if (first_key < both.begin || first_key + kTileKeys > both.end) {
      const int first = first_key + column(thread());
      FARSPAN_UNROLL
      for (int r = 0; r < 2; ++r) mask_row(scores, r, {keys_[r].begin - first, keys_[r].end - first});
    }
    softmax_.add(scores, rescale);
  }

  template <bool kIsLast>
  FARSPAN_DEVICE void end_segment(const Work& work, int segment, const OnlineSoftmax& ended) {
    const int tid = thread();
    const float sums[2] = {sum_of_row(ended.sums[0]), sum_of_row(ended.sums[1])};
    if (folds_in_shared()) return fold_in_shared<kIsLast>(work, tid, ended, sums);
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      const SegmentEnd end(args_, row_of(work, tid, r), segment, ended.max[r], sums[r], args_.whole);
      sync_warp();
      if (end.seen() && column(tid) == 0) end.store_totals();
      if (end.seen()) fold_row(args_, end, column(tid), values_, r);
    }
  }

  // Folding a segment that a row does not see changes none of its bits.
  template <bool kIsLast>
  FARSPAN_DEVICE void fold_in_shared(const Work& work, int tid, const OnlineSoftmax& ended,
                                     const float (&sums)[2]) {
    Fold folds[2];
    FARSPAN_UNROLL
    for (int r = 0; r < 2; ++r) {
      folds[r] = Fold::of(folded_[r].max, ended.max[r]);
      folded_[r] = {folds[r].max, folds[r](folded_[r].sum, sums[r])};
    }
    FARSPAN_UNROLL
    for (int n = 0; n < kValueFragments; ++n) {
      Words<4> words = has_folded_ ? load_shared<4>(folded_at(tid, n)) : Words<4>{};
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) {
        words.at[i] = bits_of(folds[i / 2](float_of(words.at[i]), values_[n][i]));
        if constexpr (kIsLast) values_[n][i] = float_of(words.at[i]);
      }
      if constexpr (!kIsLast) store_shared<4>(folded_at(tid, n), words);
    }
    has_folded_ = true;
    if constexpr (kIsLast) {
      FARSPAN_UNROLL
      for (int r = 0; r < 2; ++r) store_row(row_of(work, tid, r), column(tid), r);
    }
  }

  FARSPAN_DEVICE void store_row(const QueryRow& row, int first, int r) const {
    if (row.keys.empty()) return;
    const PartialView& partial = args_.partial;
    if (first == 0 && !args_.whole) {
      *partial.max.at(row.token, row.head) = folded_[r].max;
      *partial.sum.at(row.token, row.head) = folded_[r].sum;
    }
    const float factor = args_.whole ? folded_[r].plain_factor() : 1;
    auto* stored = reinterpret_cast<FloatPair*>(partial.values.at(row.token, row.head) + first);
    FARSPAN_UNROLL
    for (int n = 0; n < kValueFragments; ++n) {
      if (8 * n < partial.width - first)
        stored[4 * n] = {values_[n][2 * r] * factor, values_[n][2 * r + 1] * factor};
    }
  }

  const AttendArgs& args_;
  const PackedView& pages_;
  int group_;
  typename Block::Keys key_tiles_;
  typename Block::Values value_tiles_;
  Words<4> queries_[kKSteps];
  float scales_[2];
  Range keys_[2];
  OnlineSoftmax softmax_;
  float values_[kValueFragments][4];
  Totals folded_[2];  // each row's softmax totals over the earlier segments
  bool has_folded_;   // their values are in shared memory
};

}  // namespace farspan::cuda
