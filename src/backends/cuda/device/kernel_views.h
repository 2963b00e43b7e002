#pragma once

// The views of device memory from which the kernels' arguments are built. All are plain data.

#include <cstdint>

#include "backends/cuda/device/device.h"

namespace farspan::cuda {

constexpr int kSegment = 1024;  // keys; the same as kSegmentKeys
constexpr int kChunk = 8;       // channels: 16 bytes of float16

// A view of [T, H] or [T, H, D] with a contiguous last axis.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  FARSPAN_DEVICE T* at(int64_t token, int head = 0) const {
    return data + token * token_stride + head * head_stride;
  }
};

struct SequencesView {
  const int32_t* query_starts = nullptr;
  int count = 0;
  Rows<const int32_t> block_table;

  FARSPAN_DEVICE bool hold(int token) const {
    return token >= query_starts[0] && token < query_starts[count];
  }
};

// Where a row of the KV cache lies: a physical page, and the slot within it.
struct alignas(8) PageSlot {
  int32_t page;
  int32_t slot;
};

// A view of [pages, page rows, heads, ...], with strides in bytes.
struct PagedBytes {
  char* data = nullptr;
  int64_t page_stride = 0;
  int64_t slot_stride = 0;
  int64_t head_stride = 0;

  FARSPAN_DEVICE char* at(PageSlot place, int head) const {
    return data + place.page * page_stride + place.slot * slot_stride + head * head_stride;
  }
};

}  // namespace farspan::cuda
