#pragma once

// Channels of RowPages in any format, as plain data for a kernel.

#include "backends/cuda/device/codes.h"

namespace farspan {
enum class DType : uint8_t;
struct Channels;
}  // namespace farspan

namespace farspan::cuda {

// If absent, it has no width.
struct AnyChannels {
  PagedBytes codes;
  PagedBytes scales;
  Number code = Number::f32;
  Number scale = Number::f32;  // or e8m0
  bool exact_scaling = false;  // Scaling::exact
  int width = 0;
  int group = 0;   // channels for each scale; without scales, the width
  int groups = 0;  // 0 without scales
  // The largest power of two, up to 16, that divides the address of every row. At least a value's size.
  int code_alignment = 0;
  int scale_alignment = 0;

  FARSPAN_DEVICE float scale_at(Place place, int head, int index) const {
    return groups > 0 ? load_number(scale, scales.at(place, head), index) : 1.0F;
  }
  // What read_channels gives, one channel at a time.
  FARSPAN_DEVICE float at(Place place, int head, int channel) const {
    return load_number(code, codes.at(place, head), channel) * scale_at(place, head, channel / group);
  }
};

// For the host. They refuse integers, and rows that are not at a multiple of a value's size.
Number number_of(DType dtype);
AnyChannels any_view_of(const Channels& channels);

}  // namespace farspan::cuda
