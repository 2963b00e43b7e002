#pragma once

#include "backends/cuda/attention/attention_work.h"

namespace farspan::cuda {

// What scores are measured from. Minus infinity less itself would be NaN.
FARSPAN_DEVICE float origin_of(float max) { return max == -INFINITY ? 0.0F : max; }

// Adds a segment's softmax to an earlier one. Prefill and split-K both go through here, which is why they
// agree to the bit; and folding into an empty softmax changes nothing.
struct Fold {
  float max;
  float kept;
  float added;

  FARSPAN_DEVICE static Fold of(float earlier_max, float segment_max) {
    const float max = fmaxf(earlier_max, segment_max);
    return {max, fast_exp2(earlier_max - origin_of(max)), fast_exp2(segment_max - origin_of(max))};
  }

  // Adding 0 drops the sign of a zero, which depends on keys that the query does not see.
  FARSPAN_DEVICE float operator()(float earlier, float segment) const {
    return fmaf(segment, added, earlier * kept) + 0.0F;
  }
};

// Where one row's softmax over a segment goes: into the partial result, or with split-K to a place of its
// own. Several threads share a row, and all of them must make theirs before one stores the totals.
class SegmentEnd {
 public:
  SegmentEnd() = default;
  FARSPAN_DEVICE SegmentEnd(const AttendArgs& args, const QueryRow& row, int segment, float max, float sum) {
    if (!row.keys.meets(Range::of_segments(segment, 1))) return;
    const bool alone = args.split.segments > 0;
    const PartialView& into = alone ? args.split.results : args.partial;
    const int64_t token = alone ? args.split.index_of(row.token, segment) : row.token;
    max_ = into.max.at(token, row.head);
    sum_ = into.sum.at(token, row.head);
    values_ = into.values.at(token, row.head);
    const float earlier_max = alone ? -INFINITY : *max_;
    const float earlier_sum = alone ? 0.0F : *sum_;
    has_earlier_ = earlier_sum != 0;
    fold_ = Fold::of(has_earlier_ ? earlier_max : -INFINITY, max);
    total_ = fold_(earlier_sum, sum);
  }

  // The rest is only for a row that sees the segment.
  FARSPAN_DEVICE bool seen() const { return values_ != nullptr; }
  FARSPAN_DEVICE void store_totals() const {
    *max_ = fold_.max;
    *sum_ = total_;
  }
  FARSPAN_DEVICE float* values() const { return values_; }
  // If not, the values may hold anything.
  FARSPAN_DEVICE bool has_earlier() const { return has_earlier_; }
  FARSPAN_DEVICE const Fold& fold() const { return fold_; }

 private:
  float* max_ = nullptr;
  float* sum_ = nullptr;
  float* values_ = nullptr;
  bool has_earlier_ = false;
  Fold fold_{};
  float total_ = 0;
};

}  // namespace farspan::cuda
