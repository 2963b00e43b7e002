#pragma once

#include "backends/cuda/lanes.h"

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

}  // namespace farspan::cuda
