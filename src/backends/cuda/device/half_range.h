#pragma once

#include "backends/cuda/device/lanes.h"

namespace farspan::cuda {

// Powers of two that bring a peak to [2^14, 2^15) and back, so that a row of any size keeps its 11 bits.
struct HalfRange {
  float up;
  float down;  // NaN if the peak is not finite

  FARSPAN_DEVICE explicit HalfRange(uint32_t peak_bits) {
    const int exponent = greater(static_cast<int>(peak_bits >> 23), 15);
    up = float_of((127 + 14 + 127 - exponent) << 23);
    down = exponent == 0xFF ? NAN : float_of((exponent - 14) << 23);
  }
};

FARSPAN_DEVICE uint32_t higher_peak(uint32_t peak_bits, float value) {
  const uint32_t size = bits_of(value) & 0x7FFFFFFF;
  return size > peak_bits ? size : peak_bits;
}

}  // namespace farspan::cuda
