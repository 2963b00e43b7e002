#pragma once

// A kernel's view of the channels of RowPages, in any format.

#include "backends/cuda/device/number_formats.h"

namespace farspan {
enum class DType : uint8_t;
struct Channels;
}  // namespace farspan

namespace farspan::cuda {

// An absent view has a width of 0.
struct AnyChannels {
  PagedBytes codes;
  PagedBytes scales;
  Number code = Number::f32;
  Number scale = Number::f32;  // or e8m0
  bool exact_scaling = false;  // Scaling::exact
  int width = 0;
  int group = 0;   // channels for each scale; without scales, the width
  int groups = 0;  // 0 without scales
  // The largest power of two, up to 16, that divides the address of every row. It is at least a value's size.
  int code_alignment = 0;
  int scale_alignment = 0;

  FARSPAN_DEVICE float scale_at(PageSlot place, int head, int index) const {
    return groups > 0 ? load_number(scale, scales.at(place, head), index) : 1.0F;
  }
  // Dequantises one channel, to the same bits as read_channels.
  FARSPAN_DEVICE float at(PageSlot place, int head, int channel) const {
    return load_number(code, codes.at(place, head), channel) * scale_at(place, head, channel / group);
  }
};

// These run on the host. They refuse integer dtypes, and rows that are not aligned to a value's size.
Number number_of(DType dtype);
AnyChannels any_view_of(const Channels& channels);

}  // namespace farspan::cuda
