#pragma once

// scale_for of ops/pages.h, to the bit.

#include "backends/cuda/device/codes.h"
#include "backends/cuda/device/partition.h"

namespace farspan::cuda {

// The largest magnitude of `count` values, or NaN if one is. Each run of `team` lanes, a power of two, has
// values of its own. Every lane of the warp must call this.
FARSPAN_DEVICE float peak_of_group(const float* values, int count, int team) {
  int peak = 0;
  // The last value stands in for those past the end.
  const auto load = [&](int turn) { return values[lesser(turn * team + lane_index() % team, count - 1)]; };
  in_batches<1, 8>(0, (count + team - 1) / team, load, [&](int, float value) {
    peak = greater(peak, static_cast<int>(bits_of(value) & 0x7FFFFFFF));
  });
  for (int step = 1; step < team; step *= 2) {
    peak = greater(peak, static_cast<int>(shuffle(peak, lane_index() ^ step)));
  }
  return float_of(peak);
}

FARSPAN_DEVICE float scale_for_peak(Number code, bool exact, float peak) {
  if (!std::isfinite(peak)) return float_of(0x7FC00000);
  const bool e4m3 = code == Number::e4m3;
  const float largest = e4m3 ? 448 : code == Number::e2m1 ? 6 : 32767;
  if (exact) return fmaxf(peak / largest, e4m3 ? 1e-12F : 0x1p-126F);
  const float least = fmaxf(peak, e4m3 ? 1e-4F : largest * 0x1p-126F) / largest;
  return float_of((bits_of(least) + 0x7FFFFF) & 0x7F800000);
}

}  // namespace farspan::cuda
