#pragma once

// Quantisation scales on a GPU, with the same bits as the host's scale_for.

#include "backends/cuda/device/number_formats.h"
#include "backends/cuda/device/partition.h"

namespace farspan::cuda {

// Returns the largest magnitude of `count` values, or NaN if one is NaN. Each group of `lanes` adjacent
// lanes, a power of two, has values of its own. Every lane of the warp must call this.
FARSPAN_DEVICE float group_amax(const float* values, int count, int lanes) {
  int amax = 0;
  // The last value stands in for those past the end.
  const auto load = [&](int i) { return values[min_of(i * lanes + lane_index() % lanes, count - 1)]; };
  batched_loads<1, 8>(0, (count + lanes - 1) / lanes, load, [&](int, float value) {
    amax = max_of(amax, static_cast<int>(bits_of(value) & 0x7FFFFFFF));
  });
  for (int offset = 1; offset < lanes; offset *= 2) {
    amax = max_of(amax, static_cast<int>(shuffle(amax, lane_index() ^ offset)));
  }
  return float_of(amax);
}

FARSPAN_DEVICE float scale_for_amax(Number code, bool exact, float amax) {
  if (!std::isfinite(amax)) return float_of(0x7FC00000);
  const bool e4m3 = code == Number::e4m3;
  const float largest = e4m3 ? 448 : code == Number::e2m1 ? 6 : 32767;
  if (exact) return fmaxf(amax / largest, e4m3 ? 1e-12F : 0x1p-126F);
  const float min_scale = fmaxf(amax, e4m3 ? 1e-4F : largest * 0x1p-126F) / largest;
  return float_of((bits_of(min_scale) + 0x7FFFFF) & 0x7F800000);
}

}  // namespace farspan::cuda
