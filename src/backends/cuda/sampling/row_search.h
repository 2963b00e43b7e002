#pragma once

// A block's searches of one row of scores. Top-k, top-p and a draw among the best are all one radix select:
// it finds the token at which a running sum, of ones or of weights, reaches a target. Nothing is sorted.

#include "backends/cuda/sampling/block_scan.h"
#include "backends/cuda/sampling/group_scores.h"

namespace farspan::cuda {

// The best token has the lowest key, and ties go to the lower token. A NaN counts as minus infinity.
using SortKey = uint64_t;

FARSPAN_DEVICE uint32_t descending(uint32_t bits) { return bits >> 31 != 0 ? bits : bits ^ 0x7FFFFFFF; }
FARSPAN_DEVICE SortKey key_of(float score, int token) {
  return SortKey{descending(bits_of(fmaxf(score, -INFINITY) + 0.0F))} << kTokenBits | token;
}
FARSPAN_DEVICE SortKey last_key_of(float score) { return key_of(score, (1 << kTokenBits) - 1); }
FARSPAN_DEVICE float score_of(SortKey key) {
  return float_of(descending(static_cast<uint32_t>(key >> kTokenBits)));
}
FARSPAN_DEVICE int token_of(SortKey key) { return static_cast<int>(key % (1 << kTokenBits)); }

// All threads of the block make the same calls. A thread looks after one group, and a warp reads its lanes'.
class RowSearch {
  static constexpr int kDigitBits = 10;
  static constexpr int kBins = 1 << kDigitBits;
  // Shared memory, after the scan's: each bin's count and the two halves of its mass, each group's mass with
  // a gap after every 32, and what a search has found.
  static constexpr int kCounts = BlockScan::kSharedBytes;
  static constexpr int kLowHalves = kCounts + 4 * kBins;
  static constexpr int kHighHalves = kLowHalves + 4 * kBins;
  static constexpr int kGroupMasses = kHighHalves + 4 * kBins;
  static constexpr int kFound = kGroupMasses + 8 * (kBins + kLanes);

 public:
  static constexpr int kThreads = BlockScan::kThreads;
  static constexpr int kSharedBytes = kFound + 32;
  static_assert(kThreads == kBins && kThreads * kGroupTokens == 1 << kTokenBits);

  // The keys [first, last] hold just one token that counts. The sum up to and with that token is `through`.
  struct Cut {
    SortKey first;
    SortKey last;
    uint64_t through;
  };

  FARSPAN_DEVICE RowSearch(const SampleArgs& args, const float* scores, const GroupSummary* summaries,
                           float scale)
      : scores_(scores), vocabulary_(args.vocabulary), groups_(args.groups), scale_(scale) {
    if (const int group = group_of(lane_index()); group < groups_) {
      const GroupSummary summary = summaries[group];
      group_best_ = key_of(summary.max, summary.token);
      group_sum_ = summary.sum;
      met_non_finite_ = summary.non_finite != 0;
    }
    take_bin(kCounts);
    take_bin(kLowHalves);
    take_bin(kHighHalves);
    best_ = BlockScan::of(group_best_, [](SortKey a, SortKey b) { return a < b ? a : b; }).total;
  }

  FARSPAN_DEVICE SortKey best() const { return best_; }
  // This is true in some thread if a logit is not finite.
  FARSPAN_DEVICE bool met_non_finite() const { return met_non_finite_; }

  // From now on, tokens that weigh less than this fraction of the best one weigh nothing. Returns a key that
  // none of the others exceeds.
  FARSPAN_DEVICE SortKey drop_below(float weight) {
    constexpr float kSlack = 0.01F;  // covers the errors of the logarithm and the exponential
    min_weight_ = weight;
    return last_key_of(score_of(best_) + (log2f(weight) - kSlack) / scale_);
  }

  // Returns the mass of this thread's group, from its summary alone. It is 0 if that of each token is.
  FARSPAN_DEVICE uint64_t whole_group_mass() const {
    if (group_best_ == kNoGroup) return 0;
    const float units = weight_of(score_of(group_best_), score_of(best_), scale_) * kFullWeight;
    return units < 1 ? 0 : static_cast<uint64_t>(units * group_sum_);
  }

  // Returns the mass of those tokens of this thread's group whose keys are at most `last`.
  FARSPAN_DEVICE uint64_t group_mass(SortKey last) const {
    uint64_t own = 0;
    for_each_group(last, [&](int lane, const GroupScores& scores) {
      uint64_t part = 0;
      for_each_within(scores, best_, last, [&](SortKey /*key*/, float score) { part += mass_of(score); });
      part = scan_warp(part, [](uint64_t a, uint64_t b) { return a + b; });
      const uint32_t low = shuffle(static_cast<uint32_t>(part), kLanes - 1);
      const uint32_t high = shuffle(static_cast<uint32_t>(part >> 32), kLanes - 1);
      if (lane == lane_index()) own = joined(low, high);
    });
    return own;
  }

  // Returns a key that just the best `count` tokens are at most.
  FARSPAN_DEVICE SortKey cut_by_count(int count) const {
    SortKey last = key_of(-INFINITY, vocabulary_ - 1);  // This leaves out what pads the last group.
    if (count <= groups_) {
      // So many tokens are at least as good as the best of the count-th best group.
      last = select<false>(last, count, [&](SortKey first, SortKey end, auto add) {
               if (first <= group_best_ && group_best_ <= end) add(group_best_, 0.0F);
             }).last;
    }
    return select<false>(last, count,
                         [&](SortKey first, SortKey end, auto add) { for_each(first, end, add); })
        .last;
  }

  // Finds where the mass of the best tokens reaches `target`. If that of the keys up to `last` falls short of
  // it, the cut is after them.
  FARSPAN_DEVICE Cut cut_by_mass(SortKey last, uint64_t target) const {
    return select<true>(last, target,
                        [&](SortKey first, SortKey end, auto add) { for_each(first, end, add); });
  }

  // Calls visit(key, score) for each token with a key in [first, last], in the thread that has it. Those
  // that pad the last group have the highest keys, and weigh nothing.
  template <class Visit>
  FARSPAN_DEVICE void for_each(SortKey first, SortKey last, Visit visit) const {
    for_each_group(
        last, [&](int /*lane*/, const GroupScores& scores) { for_each_within(scores, first, last, visit); });
  }

  // These two draw among the keys up to `last`, and one thread calls choose(token). The first is given their
  // mass, and walks from the best token down.
  template <class Choose>
  FARSPAN_DEVICE void draw_best_first(SortKey last, uint64_t mass, double fraction, Choose choose) const {
    const Cut cut = cut_by_mass(last, target_in(mass, fraction));
    for_each(cut.first, cut.last, [&](SortKey key, float score) {
      if (mass_of(score) > 0) choose(token_of(key));
    });
  }

  // The second is given the mass of this thread's group, and walks in the order of the tokens.
  template <class Choose>
  FARSPAN_DEVICE void draw_in_order(SortKey last, uint64_t mass, double fraction, Choose choose) const {
    const auto place_of = [](int group) { return kGroupMasses + 8 * (group + group / kLanes); };
    store_wide(place_of(group_of(lane_index())), mass);
    sync_block();
    mass = load_wide(place_of(thread_index()));
    const BlockScan groups = BlockScan::sums(mass);
    const uint64_t target = target_in(groups.total, fraction);
    const Found found = share({thread_index(), 0, groups.through - mass, mass}, groups.reaches(target, mass));

    const int token = found.index * kGroupTokens + thread_index();
    const float score = thread_index() < kGroupTokens && token < vocabulary_ ? scores_[token] : -INFINITY;
    mass = key_of(score, token) <= last ? mass_of(score) : 0;
    const BlockScan tokens = BlockScan::sums(mass);
    // A summary is rounded, so its group may weigh a little less than it says.
    const uint64_t left = target - found.before;
    if (tokens.reaches(left < tokens.total ? left : tokens.total, mass)) choose(token);
  }

 private:
  static constexpr SortKey kNoGroup = UINT64_MAX;

  // A bin or a group, with its count and mass, and the mass before it.
  struct Found {
    int index;
    int count;
    uint64_t before;
    uint64_t own;
  };

  // Likely tokens have neighbouring ids, so neighbouring groups go to different warps.
  FARSPAN_DEVICE static int group_of(int lane) { return lane * kLanes + warp_index(); }

  FARSPAN_DEVICE static uint64_t target_in(uint64_t mass, double fraction) {
    const auto passed = static_cast<uint64_t>(fraction * static_cast<double>(mass));
    return passed < mass ? passed + 1 : mass;
  }

  FARSPAN_DEVICE uint64_t mass_of(float score) const {
    const float weight = weight_of(score, score_of(best_), scale_);
    return weight < min_weight_ ? 0 : static_cast<uint64_t>(weight * kFullWeight);
  }

  // The whole warp calls visit(lane, scores) for the group of each lane that has a key of at most `last`.
  template <class Visit>
  FARSPAN_DEVICE void for_each_group(SortKey last, Visit visit) const {
    FARSPAN_ROLLED
    for (uint32_t lanes = ballot(group_best_ <= last); lanes != 0; lanes &= lanes - 1) {
      const int lane = count_bits((lanes - 1) & ~lanes);
      visit(lane, GroupScores(scores_, group_of(lane), vocabulary_));
    }
  }

  template <class Visit>
  FARSPAN_DEVICE void for_each_within(const GroupScores& scores, SortKey first, SortKey last,
                                      Visit visit) const {
    FARSPAN_UNROLL
    for (int i = 0; i < GroupScores::kCount; ++i) {
      const SortKey key = key_of(scores.at[i], scores.token(i));
      if (first <= key && key <= last) visit(key, scores.at[i]);
    }
  }

  // Each round spreads the keys that are still in question over the bins, and keeps one bin.
  // `entries(first, last, add)` calls add(key, score) for those keys.
  template <bool kByMass, class Entries>
  FARSPAN_DEVICE Cut select(SortKey last, uint64_t target, Entries entries) const {
    SortKey first = best_;
    uint64_t before = 0;
    FARSPAN_ROLLED
    while (true) {
      const int width = static_cast<int>(bits_of(static_cast<float>(last - first)) >> 23) - 126;  // in bits
      const int shift = max_of(width - kDigitBits, 0);
      entries(first, last, [&](SortKey key, float score) {
        const int bin = 4 * static_cast<int>((key - first) >> shift);
        kByMass ? add_mass(bin, mass_of(score)) : increment_shared(kCounts + bin);
      });
      sync_block();
      const uint32_t count = take_bin(kCounts);
      const uint64_t own = kByMass ? joined(take_bin(kLowHalves), take_bin(kHighHalves)) : count;
      const BlockScan bins = BlockScan::sums(own);
      if (before + bins.total < target) return {first, last, before + bins.total};

      const Found found = share({thread_index(), static_cast<int>(count), bins.through - own, own},
                                bins.reaches(target - before, own));
      first += static_cast<SortKey>(found.index) << shift;
      const SortKey end = first + ((SortKey{1} << shift) - 1);
      last = end < last ? end : last;
      before += found.before;
      if (found.count == 1) return {first, last, before + found.own};
    }
  }

  // Shared memory adds only 32 bits at once, so the carry goes to a second word.
  FARSPAN_DEVICE static void add_mass(int bin, uint64_t mass) {
    if (mass == 0) return;
    increment_shared(kCounts + bin);
    const auto low = static_cast<uint32_t>(mass);
    const auto high = static_cast<uint32_t>((mass + add_shared(kLowHalves + bin, low)) >> 32);
    if (high != 0) add_shared(kHighHalves + bin, high);
  }

  // Returns this thread's word of the bins, and leaves it at zero.
  FARSPAN_DEVICE static uint32_t take_bin(int words) {
    const uint32_t word = load_shared<1>(words + 4 * thread_index()).at[0];
    store_shared<1>(words + 4 * thread_index(), {});
    return word;
  }

  // All threads get the value of the one that `has_it`. There must be a barrier between two calls.
  FARSPAN_DEVICE static Found share(const Found& own, bool has_it) {
    if (has_it) {
      store_wide(kFound, joined(own.index, own.count));
      store_wide(kFound + 8, own.before);
      store_wide(kFound + 16, own.own);
    }
    sync_block();
    const Words<2> place = load_shared<2>(kFound);
    return {static_cast<int>(place.at[0]), static_cast<int>(place.at[1]), load_wide(kFound + 8),
            load_wide(kFound + 16)};
  }

  const float* scores_;
  int vocabulary_;
  int groups_;
  float scale_;
  float min_weight_ = 0;
  SortKey best_ = 0;
  SortKey group_best_ = kNoGroup;
  float group_sum_ = 0;
  bool met_non_finite_ = false;
};

}  // namespace farspan::cuda
