#pragma once

// Gathers one channel of several rows of RowPages in any format, for the kernels that work in float32.

#include "backends/cuda/device/channel_views.h"

namespace farspan::cuda {

// Rows are named by an array of PageSlot in shared memory.
FARSPAN_DEVICE void store_place(int offset, PageSlot place) {
  store_shared<2>(offset, {{static_cast<uint32_t>(place.page), static_cast<uint32_t>(place.slot)}});
}

// Multiplies by number `index` of each row. Choosing the format first lets the loads go out together.
template <int kCount, Number kNumber, Number... kOthers>
FARSPAN_DEVICE void multiply_by_stored(Number number, const PagedBytes& rows, int places, int head, int index,
                                       float (&values)[kCount]) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (number != kNumber)
      return multiply_by_stored<kCount, kOthers...>(number, rows, places, head, index, values);
  }
  FARSPAN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Words<2> place = load_shared<2>(places + 8 * i);
    const char* row = rows.at({static_cast<int32_t>(place.at[0]), static_cast<int32_t>(place.at[1])}, head);
    values[i] *= load_number(kNumber, row, index);
  }
}

template <int kCount>
FARSPAN_DEVICE void gather(const AnyChannels& channels, int places, int head, int channel,
                           float (&values)[kCount]) {
  FARSPAN_UNROLL
  for (float& value : values) value = 1;
  if (channels.groups > 0) {
    multiply_by_stored<kCount, Number::f32, Number::e8m0>(channels.scale, channels.scales, places, head,
                                                          channel / channels.group, values);
  }
  multiply_by_stored<kCount, Number::f32, Number::f16, Number::bf16, Number::e4m3, Number::e2m1>(
      channels.code, channels.codes, places, head, channel, values);
}

}  // namespace farspan::cuda
