#pragma once

#include "backends/cuda/device/warp_utils.h"

namespace farspan::cuda {

// Powers of two that scale a row's amax (its largest magnitude) to [2^14, 2^15) and back, so that a row of
// any size keeps its 11 bits in float16.
struct HalfRange {
  float up;
  float down;  // NaN if the amax is not finite

  FARSPAN_DEVICE explicit HalfRange(uint32_t amax_bits) {
    const int exponent = max_of(static_cast<int>(amax_bits >> 23), 15);
    up = float_of((127 + 14 + 127 - exponent) << 23);
    down = exponent == 0xFF ? NAN : float_of((exponent - 14) << 23);
  }
};

FARSPAN_DEVICE uint32_t update_amax(uint32_t amax_bits, float value) {
  const uint32_t size = bits_of(value) & 0x7FFFFFFF;
  return size > amax_bits ? size : amax_bits;
}

}  // namespace farspan::cuda
